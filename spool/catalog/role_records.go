package catalog

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

var roleKey = recordKey{kind: kindRole}

// Role is a relay's state in the life cycle of a pair, with the names and logs that belong to that state.
type Role struct {
	feedback.Role
	// Copy is set exactly in the states of a mirror.
	Copy *Copy
	// FormerName is the name that a promoted relay had as a mirror.
	FormerName protocol.SlotName
	// Permit is the one that a first relay has begun to issue, or the last under which a mirror has caught up.
	Permit feedback.Permit
	// Ahead says that a first relay has run without the mirror that it names, and that has not caught up since.
	Ahead bool
}

// Copy is what a mirror knows of its own copy of the first relay. It is immutable.
type Copy struct {
	// Name is the mirror's name, and Of is the first relay's name.
	Name protocol.SlotName `json:"name"`
	Of   protocol.SlotName `json:"of,omitzero"`
	// Histories has the history that the log of each feed lies on. The feeds' records can be ahead of the logs.
	Histories map[feedback.FeedID]protocol.History `json:"histories,omitempty"`
	// TakingOver says that the mirror may have traded its permit for a fence, and has yet to learn the outcome.
	TakingOver bool `json:"taking_over,omitzero"`
	// Bid is the number by which an empty relay knows the slot that makes it the first of its pair.
	Bid uint32 `json:"bid,omitzero"`
}

// roleRecord is the form of a Role on disk. Its flags encode the state, and only this file reads them.
type roleRecord struct {
	Lineage    uint64            `json:"lineage,omitzero"`
	Generation uint32            `json:"generation,omitzero"`
	Mirrored   bool              `json:"mirrored,omitzero"`
	Replaced   bool              `json:"replaced,omitzero"`
	Outdated   bool              `json:"outdated,omitzero"`
	Alone      bool              `json:"alone,omitzero"`
	Copy       *copyRecord       `json:"copy,omitempty"`
	FormerName protocol.SlotName `json:"former_name,omitzero"`
	Archived   bool              `json:"archived,omitzero"`
	Unbacked   bool              `json:"unbacked,omitzero"`
	Permit     feedback.Permit   `json:"permit,omitzero"`
	Ahead      bool              `json:"ahead,omitzero"`
}

type copyRecord struct {
	Copy
	Complete  bool `json:"complete,omitzero"`
	Returning bool `json:"returning,omitzero"`
}

func (r roleRecord) state() feedback.RoleState {
	switch {
	case r.Replaced:
		return feedback.RoleReplaced
	case r.Outdated:
		return feedback.RoleOutdated
	case r.Copy != nil && r.Lineage == 0:
		return feedback.RoleEmptyMirror
	case r.Copy != nil && r.Copy.Returning:
		return feedback.RoleReturning
	case r.Copy != nil && r.Copy.Complete:
		return feedback.RoleCompleteMirror
	case r.Copy != nil:
		return feedback.RolePartialMirror
	case r.Mirrored:
		return feedback.RolePaired
	case r.Lineage != 0:
		return feedback.RoleSingle
	}
	return feedback.RoleNew
}

func (r roleRecord) role() Role {
	role := Role{
		Role: feedback.Role{
			State: r.state(), Lineage: r.Lineage, Generation: r.Generation, Unbacked: r.Unbacked, Archived: r.Archived,
		},
		FormerName: r.FormerName, Permit: r.Permit, Ahead: r.Ahead,
	}
	if r.Copy != nil {
		role.Copy = &r.Copy.Copy
	} else {
		role.MustEvict = r.Generation > 0 && !r.Alone
	}
	return role
}

func (r Role) record() roleRecord {
	state := r.Stored().State
	stored := roleRecord{
		Lineage: r.Lineage, Generation: r.Generation, FormerName: r.FormerName, Unbacked: r.Unbacked, Permit: r.Permit,
		Archived: r.Archived, Ahead: r.Ahead,
		Mirrored: state == feedback.RolePaired,
		Replaced: state == feedback.RoleReplaced,
		Outdated: state == feedback.RoleOutdated,
	}
	if state.Mirror() {
		stored.Copy = &copyRecord{
			Copy: *r.Copy, Complete: state == feedback.RoleCompleteMirror, Returning: state == feedback.RoleReturning,
		}
	} else {
		stored.Alone = r.Generation > 0 && !r.MustEvict
	}
	return stored
}

// Role returns the relay's role. A directory without the record is in the state feedback.RoleNew.
func (c *Catalog) Role() (Role, error) {
	stored, err := getRecord[roleRecord](c, roleKey)
	return stored.role(), err
}

// PutRole replaces the relay's role.
func (c *Catalog) PutRole(r Role) error { return putRecord(c, roleKey, r.record()) }

// PutRoleWithUpstream replaces the relay's role and the upstream's record, both or neither.
func (c *Catalog) PutRoleWithUpstream(r Role, u Upstream) error {
	return c.PutPromotion(r, u, SlotChanges{})
}

// PutPromotion stores all that a mirror's promotion changes in one write, so a crash leaves either a mirror or
// a first relay.
func (c *Catalog) PutPromotion(r Role, u Upstream, slots SlotChanges) error {
	list := slots.list()
	addRecord(&list, roleKey, r.record())
	addRecord(&list, upstreamKey, u)
	return c.commitAudited(list, slots.Audit)
}
