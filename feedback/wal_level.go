package feedback

// AllowsDecoding reports whether a server of that major version can have logical slots under a wal_level. From
// PostgreSQL 19 on, the first such slot raises effective_wal_level by itself, and a standby follows its primary.
func AllowsDecoding(major int, walLevel string) bool {
	return walLevel == "logical" || major >= 19 && walLevel == "replica"
}
