package feedback

import "cmp"

// WhenFull says what becomes of a slot whose backlog no longer fits into the spool.
type WhenFull string

const (
	// WaitWhenFull parks the slot, so that the rest of its backlog waits on the upstream.
	WaitWhenFull WhenFull = "wait"
	// EvictWhenFull invalidates the slot.
	EvictWhenFull WhenFull = "evict"
)

// Quota is a slot's share of the spool.
type Quota struct {
	// MaxSize is the most bytes that the slot's backlog may take. With zero, only the spool's own limit counts.
	MaxSize  uint64   `json:"max_size,omitzero"`
	WhenFull WhenFull `json:"when_full,omitzero"`
}

// Evicts reports whether the slot is given up when it does not fit.
func (q Quota) Evicts() bool { return q.WhenFull == EvictWhenFull }

// OwnQuota is what an operator has set for one slot. Its zero value leaves everything to the config file.
type OwnQuota struct {
	Quota
	// HasMaxSize says that MaxSize counts, even if it is zero.
	HasMaxSize bool `json:"has_max_size,omitzero"`
}

// Over returns the quota in force, given that of the config file.
func (o OwnQuota) Over(configured Quota) Quota {
	if o.HasMaxSize {
		configured.MaxSize = o.MaxSize
	}
	configured.WhenFull = cmp.Or(o.WhenFull, configured.WhenFull)
	return configured
}
