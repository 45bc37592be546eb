package spool

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Subscription is the logical side of a slot. It is immutable.
type Subscription struct {
	Database string `json:"database"`
	feedback.Route
	// Published narrows the route's legs, and is zero once there are none.
	Published protocol.Published `json:"published,omitzero"`
	Failover  bool               `json:"failover,omitzero"`
	Gate      GateID             `json:"gate"`
	// Restored is set on a slot that was restored, to what its consumer had applied by
	// then. A stream that names no position of its own starts there.
	Restored protocol.LSN  `json:"restored,omitzero"`
	Fork     feedback.Fork `json:"fork,omitzero"`
	// Rewound is the position that the slot was rewound to, until its next stream.
	Rewound protocol.LSN `json:"rewound,omitzero"`
}
