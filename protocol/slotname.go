package protocol

import "strings"

// maxNameLen is the longest identifier that PostgreSQL keeps.
const maxNameLen = 63

// SlotName names a replication slot.
type SlotName string

// Validate applies PostgreSQL's rules for a new slot's name.
func (n SlotName) Validate() error {
	switch {
	case n == "":
		return Errorf(InvalidName, `replication slot name "" is too short`)
	case len(n) > maxNameLen:
		return Errorf(NameTooLong, "replication slot name %q is too long", n).
			WithHint("Use at most %d characters.", maxNameLen)
	case strings.Trim(string(n), "abcdefghijklmnopqrstuvwxyz0123456789_") != "":
		return Errorf(InvalidName, "replication slot name %q contains invalid character", n).
			WithHint("Replication slot names may only contain lower case letters, numbers, and the underscore character.")
	}
	return nil
}

// ConflictDetectionSlot is the slot that a subscriber keeps for retain_dead_tuples, from PostgreSQL 19 on.
const ConflictDetectionSlot SlotName = "pg_conflict_detection"

// Reserved reports whether a server of that major version keeps the name for a slot of its own.
func (n SlotName) Reserved(major int) bool { return major >= 19 && n == ConflictDetectionSlot }

// Quoted returns the name as an identifier for a replication command.
func (n SlotName) Quoted() string { return quote(string(n), `"`) }
