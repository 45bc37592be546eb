package adminsock

import "github.com/walrelay/walrelay/protocol"

// Each path takes a POST of a Request. It answers with its result, or with status 409 and a protocol.Error.
const (
	StatusPath      = "/status"
	CreateSlotPath  = "/slot/create"
	DropSlotPath    = "/slot/drop"
	RestoreSlotPath = "/slot/restore"
	RewindSlotPath  = "/slot/rewind"
	AdoptSlotPath   = "/slot/adopt"
	ReleaseSlotPath = "/slot/release"
	SetDelayPath    = "/slot/delay"
	SetQuotaPath    = "/slot/quota"
	SetParallelPath = "/slot/parallel"
	PausePath       = "/slot/pause"
	ResumePath      = "/slot/resume"
	DropFeedPath    = "/feed/drop"
	ReadyPath       = "/failover/ready"
	CheckPath       = "/check"
	PromotePath     = "/mirror/promote"
	FindPath        = "/queue/find"
	StopBeforePath  = "/queue/stop-before"
	StepPath        = "/queue/step"
	SkipPath        = "/queue/skip"
	UnskipPath      = "/queue/unskip"
	PlanUndoPath    = "/queue/plan-undo"
)

// These paths answer with a stream of Line values.
const (
	QueuePath   = "/queue/list"
	RowsPath    = "/queue/rows"
	ChangesPath = "/queue/changes"
	AuditPath   = "/audit"
	SalvagePath = "/salvage"
	// ComparePath and ResyncPath take an admin.CompareRequest and an admin.ResyncRequest, and report their progress.
	ComparePath = "/compare"
	ResyncPath  = "/resync"
	VerifyPath  = "/verify"
)

// FetchWALPath answers with a file's bytes. If it cannot finish, ErrorTrailer has a protocol.Error.
const (
	FetchWALPath = "/wal/fetch"
	ErrorTrailer = "Walrelay-Error"
)

// Request is a command's body.
type Request[Args any] struct {
	// Name is the name of the slot or feed that the command acts on, if any.
	Name protocol.SlotName `json:"name,omitzero"`
	Args Args              `json:"args"`
	// Reason and SudoUser go into the audit log.
	Reason   string `json:"reason,omitzero"`
	SudoUser string `json:"sudo_user,omitzero"`
}

// None is the arguments of a command that has none.
type None struct{}

// Line is one line of a streamed answer. The last line has no item, so that a client can tell a complete answer from
// one that was cut short.
type Line[Item any] struct {
	Item  *Item           `json:"item,omitempty"`
	Error *protocol.Error `json:"error,omitempty"`
}

// Step is an item in the answer of a command that reports its progress. The last step has the result.
type Step[Progress, Result any] struct {
	Progress Progress `json:"progress"`
	Result   *Result  `json:"result,omitempty"`
}
