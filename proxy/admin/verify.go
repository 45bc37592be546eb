package admin

// Verification is the outcome of reading the whole spool.
type Verification struct {
	OK           bool     `json:"ok"`
	CheckedBytes uint64   `json:"checked_bytes"`
	Damage       []Damage `json:"damage"`
	// Faults describe damage to the catalog, and to the files that say where the data is.
	Faults []string `json:"faults"`
}

// VerifyProgress says how many of the spool's bytes on disk have been read.
type VerifyProgress struct {
	DoneBytes  uint64 `json:"done_bytes"`
	TotalBytes uint64 `json:"total_bytes"`
}

// Part names what is damaged: the WAL or a feed.
func (d Damage) Part() string {
	part := "WAL"
	if d.Feed != "" {
		part = "feed " + string(d.Feed)
	}
	if d.InArchive {
		return "the archive's " + part
	}
	return part
}
