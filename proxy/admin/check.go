package admin

// Report is the outcome of a check.
type Report struct {
	// OK says that no finding has the level Failure.
	OK bool `json:"ok"`
	// ByRelay says that the running relay checked the settings that it has in force.
	ByRelay  bool      `json:"by_relay"`
	Findings []Finding `json:"findings"`
}

// Finding is the result of one test.
type Finding struct {
	Level Level `json:"level"`
	Topic Topic `json:"topic"`
	// Kind and Subject are those of the Problem that a Warning or a Failure stands for.
	Kind    ProblemKind `json:"kind,omitempty"`
	Subject string      `json:"subject,omitempty"`
	// Server is the address of the server that the finding is about, if any.
	Server  string `json:"server,omitempty"`
	Message string `json:"message"`
	Detail  string `json:"detail,omitempty"`
	// Hint says how to fix a Warning or a Failure.
	Hint string `json:"hint,omitempty"`
}

// Level says how much a finding matters.
type Level string

// The levels of a finding. With a Failure the relay cannot do what it is set up for. A Warning is a risk or a limit.
const (
	Passed  Level = "ok"
	Warning Level = "warning"
	Failure Level = "failure"
)

// Topic says what a Finding is about.
type Topic string

// The topics of findings.
const (
	TopicSettings      Topic = "settings"
	TopicDataDirectory Topic = "data_directory"
	TopicOpenFiles     Topic = "open_files"
	TopicListen        Topic = "listen"
	TopicRelay         Topic = "relay"
	TopicCertificate   Topic = "certificate"
	TopicConnection    Topic = "connection"
	TopicPhysicalLogin Topic = "physical_login"
	TopicLogicalLogin  Topic = "logical_login"
	TopicRole          Topic = "role"
	TopicEncryption    Topic = "encryption"
	TopicVersion       Topic = "version"
	TopicWALLevel      Topic = "wal_level"
	TopicFreeSlots     Topic = "free_slots"
	TopicFreeSenders   Topic = "free_senders"
	TopicKeepSize      Topic = "max_slot_wal_keep_size"
	TopicIdleTimeout   Topic = "idle_replication_slot_timeout"
	TopicSynchronous   Topic = "synchronous_standby_names"
	TopicSlots         Topic = "slots"
)
