package protocol

import "slices"

// Command is a parsed replication command: one of the types in this file.
type Command interface{ command() }

// IdentifySystem is IDENTIFY_SYSTEM.
type IdentifySystem struct{}

// Show is SHOW.
type Show struct{ Name string }

// TimelineHistory is TIMELINE_HISTORY.
type TimelineHistory struct{ Timeline TimelineID }

// Option is one entry of an option list. A bare-word option of PostgreSQL 14 is
// given in the form that replaced it.
type Option struct {
	Name     string
	Value    string
	HasValue bool
}

// CreateSlot is CREATE_REPLICATION_SLOT.
type CreateSlot struct {
	Name      SlotName
	Temporary bool
	Logical   bool
	// ReserveWAL applies to a physical slot.
	ReserveWAL bool
	// Plugin and Options apply to a logical slot.
	Plugin  string
	Options []Option
}

// TwoPhase reports whether the slot is to be two-phase.
func (c CreateSlot) TwoPhase() bool {
	return slices.ContainsFunc(c.Options, func(option Option) bool {
		on, _ := option.Boolean()
		return on && option.Name == "two_phase"
	})
}

// ReadSlot is READ_REPLICATION_SLOT.
type ReadSlot struct{ Name SlotName }

// AlterSlot is ALTER_REPLICATION_SLOT.
type AlterSlot struct {
	Name    SlotName
	Options []Option
}

// Check returns PostgreSQL's error for the command's options, which comes before any about the slot.
func (a AlterSlot) Check() error {
	seen := map[string]bool{}
	for _, option := range a.Options {
		switch {
		case option.Name != "failover" && option.Name != "two_phase":
			return Errorf(InternalError, "unrecognized option: %s", option.Name)
		case seen[option.Name]:
			return Errorf(SyntaxError, "conflicting or redundant options")
		}
		seen[option.Name] = true
		if _, err := option.Boolean(); err != nil {
			return err
		}
	}
	return nil
}

// DropSlot is DROP_REPLICATION_SLOT.
type DropSlot struct {
	Name SlotName
	Wait bool
}

// StartPhysical is START_REPLICATION for WAL.
type StartPhysical struct {
	// Slot is empty for a stream without one.
	Slot  SlotName
	Start LSN
	// Timeline is zero for the server's current one.
	Timeline TimelineID
}

// StartLogical is START_REPLICATION for logical changes.
type StartLogical struct {
	Slot    SlotName
	Start   LSN
	Options []Option
}

// BaseBackup is BASE_BACKUP. Its options are left to the server that runs it.
type BaseBackup struct{}

// UploadManifest is UPLOAD_MANIFEST.
type UploadManifest struct{}

// SQL is any text that does not begin with a replication command's keyword.
type SQL struct{}

func (IdentifySystem) command()  {}
func (Show) command()            {}
func (TimelineHistory) command() {}
func (CreateSlot) command()      {}
func (ReadSlot) command()        {}
func (AlterSlot) command()       {}
func (DropSlot) command()        {}
func (StartPhysical) command()   {}
func (StartLogical) command()    {}
func (BaseBackup) command()      {}
func (UploadManifest) command()  {}
func (SQL) command()             {}
