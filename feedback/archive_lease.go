package feedback

// ArchiveHolder names the one data directory that may write to an archive.
type ArchiveHolder struct {
	// Lineage and Generation are those of the relay's Role.
	Lineage    uint64 `json:"lineage"`
	Generation uint32 `json:"generation"`
	// ID is a random number. It tells a promoted mirror from a restored directory of the same generation.
	ID uint64 `json:"id"`
}

// ArchiveClaim is what a relay knows when it asks for its archive's lease.
type ArchiveClaim struct {
	// Theirs is the holder that the archive names. It is zero if there is no archive at that place.
	Ours, Theirs ArchiveHolder
	// Written says that the relay has had an archive, and Moved that this had another URL.
	Written, Moved bool
	// Needed says that a slot needs something that only that archive has.
	Needed bool
	// Short says that a slot needs a log which the archive at that place does not have as far as the relay had put it.
	Short bool
	// Newer says that the archive's catalog has writes which the relay's Ancestry lacks.
	Newer bool
}

// ArchiveVerdict is the outcome of an ArchiveClaim.
type ArchiveVerdict string

const (
	// ArchiveBegin lets the relay begin an archive.
	ArchiveBegin ArchiveVerdict = "begin"
	// ArchiveTake lets it go on with the one that is there.
	ArchiveTake ArchiveVerdict = "take"
	// ArchiveMissing means that the archive is not where it was. The store may be the wrong one, or not mounted.
	ArchiveMissing ArchiveVerdict = "missing"
	// ArchiveShort means that the place has an older copy of the archive, or one that is not finished.
	ArchiveShort ArchiveVerdict = "short"
	// ArchiveForeign means that the archive is that of another relay.
	ArchiveForeign ArchiveVerdict = "foreign"
	// ArchiveReplaced means that a restored directory or a promoted mirror has taken the relay's place.
	ArchiveReplaced ArchiveVerdict = "replaced"
	// ArchiveOutdated means that the relay runs on an older copy of its directory.
	ArchiveOutdated ArchiveVerdict = "outdated"
)

// Judge decides whether the relay may write to the archive.
func (c ArchiveClaim) Judge() ArchiveVerdict {
	switch ours, theirs := c.Ours, c.Theirs; {
	case theirs == ArchiveHolder{} && c.Written && (!c.Moved || c.Needed):
		return ArchiveMissing
	case theirs == ArchiveHolder{}:
		return ArchiveBegin
	case theirs.Lineage != ours.Lineage:
		return ArchiveForeign
	case theirs.Generation < ours.Generation:
		return ArchiveTake
	case theirs != ours:
		return ArchiveReplaced
	case c.Newer:
		return ArchiveOutdated
	case c.Short:
		return ArchiveShort
	}
	return ArchiveTake
}

// RestoredRole returns the role of a directory that is restored from the archive of a holder. It is that of a mirror
// which was promoted in the holder's place. promoteAfter says that mirror.promote_after is set.
func RestoredRole(holder ArchiveHolder, promoteAfter bool) Role {
	copied := Role{State: RoleCompleteMirror, Lineage: holder.Lineage, Generation: holder.Generation, Archived: true}
	return copied.Step(RoleEvent{Kind: OnPromote, KnowsCluster: true, PromoteAfter: promoteAfter}).Next
}
