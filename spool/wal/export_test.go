package wal

// These names let package wal_test reach the writer's thresholds.
const (
	MinBacklog   = minBacklog
	MaxTableSize = maxTableSize
	MaxTableAge  = maxTableAge
)
