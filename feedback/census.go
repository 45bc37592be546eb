package feedback

import (
	"maps"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// Look is what the upstream's catalog says of a database's publications at one moment.
type Look struct {
	// Position is at or past the commit of all that the look has seen.
	Position protocol.LSN
	// All transactions before Xmin had ended, and none from Xmax on.
	Xmin, Xmax protocol.FullXID
	// Digests stand for the catalog rows of the feed's publications. Each begins with the publication's OID and a colon.
	// One that does not exist has none.
	Digests map[string]string
	// Members counts the rows that put a table or a schema into any publication, and LastMember is the highest OID among
	// them.
	// Older counts those up to the LastMember of the look before.
	Members, Older int64
	LastMember     uint32
	// Deleted is how many such rows the server's statistics say were ever deleted. It is negative if the server does not
	// count.
	Deleted int64
	// Exclusions stands for the catalog rows by which publications have lost tables without a deletion.
	Exclusions string
}

// Census says since when a feed's publications have been as they were at the last look. It is immutable.
//
// Two equal looks do not show that nothing happened between them: a table can join a publication
// and leave it again. That deletes a row which no look has seen, so the census compares the rows that
// it saw go with the server's count of deletions.
type Census struct {
	Publications map[string]Definition `json:"publications,omitempty"`
	// WholeSince is a position since which no publication of the database has lost a member.
	WholeSince protocol.LSN `json:"whole_since,omitzero"`
	// Horizons are those of some of the looks, in order.
	Horizons []CensusHorizon `json:"horizons,omitempty"`

	Members    int64  `json:"members,omitzero"`
	LastMember uint32 `json:"last_member,omitzero"`
	Deleted    int64  `json:"deleted,omitzero"`
	Exclusions string `json:"exclusions,omitzero"`
	// Uncounted is how many rows were seen to go that Deleted lacks so far. Statistics arrive late.
	Uncounted int64 `json:"uncounted,omitzero"`
}

// Definition is one publication's entry in a census.
type Definition struct {
	Digest string `json:"digest"`
	// Since is a position from which on it has been as it is, and WholeSince one from which on it has lost no member.
	Since      protocol.LSN `json:"since"`
	WholeSince protocol.LSN `json:"whole_since"`
}

// CensusHorizon says that all transactions before Xmin had ended at a position.
type CensusHorizon struct {
	Position protocol.LSN     `json:"position"`
	Xmin     protocol.FullXID `json:"xmin"`
}

// NewCensus takes in a first look. The horizon is that of the feed's upstream slot, which reaches further back.
func NewCensus(look Look, slot CensusHorizon) Census {
	if look.Xmax <= slot.Xmin { // No transaction has ended since.
		look.Position = slot.Position
	}
	return Census{Horizons: []CensusHorizon{slot}}.With(look)
}

// With takes in a further look.
func (c Census) With(look Look) Census {
	gone := max(0, c.Members-look.Older)
	uncounted := c.Uncounted + gone - (look.Deleted - c.Deleted)
	unseen := c.WholeSince == 0 || uncounted < 0 || look.Deleted < c.Deleted || look.Deleted < 0
	next := Census{
		Publications: map[string]Definition{}, WholeSince: c.WholeSince,
		Members: look.Members, LastMember: look.LastMember, Deleted: look.Deleted, Exclusions: look.Exclusions,
	}
	if !unseen {
		next.Uncounted = uncounted
	}
	lost := gone > 0 || look.Exclusions != c.Exclusions
	if unseen || lost {
		next.WholeSince = look.Position
	}
	for name, digest := range look.Digests {
		known := c.Publications[name]
		switch {
		case known.Digest == digest && !unseen:
		// The OID differs, so another publication has taken the name.
		case known.Digest != "" && !strings.HasPrefix(known.Digest, digest[:strings.Index(digest, ":")+1]):
			known = Definition{Digest: digest, Since: look.Position, WholeSince: look.Position}
		case known.Digest != "" && !unseen && !lost:
			known = Definition{Digest: digest, Since: look.Position, WholeSince: known.WholeSince}
		default:
			known = Definition{Digest: digest, Since: look.Position, WholeSince: next.WholeSince}
		}
		next.Publications[name] = known
	}
	next.Horizons = c.Horizons
	if len(c.Horizons) == 0 || look.Xmin > c.Horizons[len(c.Horizons)-1].Xmin {
		next.Horizons = append(slices.Clone(c.Horizons), CensusHorizon{Position: look.Position, Xmin: look.Xmin})
		next.Horizons = thin(next.Horizons, func(h CensusHorizon) protocol.LSN { return h.Position })
	}
	return next
}

// Adopt returns the census with what another, of a later look, knows of some publications that this one lacks.
func (c Census) Adopt(other Census, publications []string) Census {
	known := map[string]Definition{}
	for _, name := range publications {
		if definition, exists := other.Publications[name]; exists {
			known[name] = definition
		}
	}
	maps.Copy(known, c.Publications)
	c.Publications = known
	return c
}

// EndedBy reports whether a transaction is known to have ended before a position.
func (c Census) EndedBy(xid protocol.FullXID, pos protocol.LSN) bool {
	shows := func(h CensusHorizon) bool { return h.Position <= pos && xid < h.Xmin }
	return xid != 0 && slices.ContainsFunc(c.Horizons, shows)
}

// Since returns a position from which on a publication has been as it is, or MaxLSN if it does not exist.
func (c Census) Since(publication string) protocol.LSN {
	if known, exists := c.Publications[publication]; exists {
		return known.Since
	}
	return protocol.MaxLSN
}

// Missing returns those of a feed's publications that did not exist at the last look, if there has been one.
func (c Census) Missing(publications []string) []string {
	return slices.DeleteFunc(slices.Clone(publications), func(name string) bool {
		return c.WholeSince == 0 || c.Since(name) != protocol.MaxLSN
	})
}

// Equal reports whether two censuses say the same.
func (c Census) Equal(other Census) bool {
	return maps.Equal(c.Publications, other.Publications) && slices.Equal(c.Horizons, other.Horizons) &&
		c.WholeSince == other.WholeSince && c.Members == other.Members && c.LastMember == other.LastMember &&
		c.Deleted == other.Deleted && c.Uncounted == other.Uncounted && c.Exclusions == other.Exclusions
}
