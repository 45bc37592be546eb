package overlay

import (
	"encoding/hex"
	"encoding/json"
	"regexp"

	"github.com/walrelay/walrelay/protocol"
)

// reason says why SQL is refused. To refuse SQL, the relay sends the server a statement that fails with the reason in
// its message, so that transactions and pipelines go on as after any error. The relay then replaces the server's
// error with its own.
type reason string

// The reasons for a refusal. The subject of each is the name of a function, view or slot, unless noted.
const (
	inCommand       reason = "command" // The subject is the command.
	inStoredCode    reason = "stored"
	storedUnchecked reason = "unchecked" // The subject is the cause.
	inForm          reason = "form"
	tooLong         reason = "length"
	afterCall       reason = "order"
	tooManyPrepared reason = "prepared"
	changesOfRelays reason = "changes"
	changesOfOwn    reason = "own"
	superseded      reason = "superseded"
	failed          reason = "failed" // The subject is an error, as JSON.
)

// refusal is a reason with its subject. The zero value means that nothing is refused.
type refusal struct {
	reason  reason
	subject string
}

// maxSubject keeps a client's text from filling an error.
const maxSubject = 512

var refusalPattern = regexp.MustCompile(`walrelay_refuses_([a-z]+)_([0-9a-f]*)`)

func (r reason) prefix() string { return "walrelay_refuses_" + string(r) + "_" }

// failsChangesCall reports whether the reason is one for which the relay fails a get or a peek.
func (r reason) failsChangesCall() bool {
	return r == changesOfRelays || r == superseded || r == failed
}

// text encodes the refusal as one word. That is neither a number nor JSON, so a cast to either fails and quotes it.
func (r refusal) text() string {
	return r.reason.prefix() + hex.EncodeToString([]byte(r.subject[:min(len(r.subject), maxSubject)]))
}

// failureText is the text of a refusal that stands for an error.
func failureText(err error) string {
	subject, _ := json.Marshal(protocol.Describe(err)) // It has only strings.
	return failed.prefix() + hex.EncodeToString(subject)
}

// sql returns a statement that fails with the refusal's text as soon as the server parses it.
func (r refusal) sql() string { return "SELECT '" + r.text() + "'::pg_catalog.int4" }

// parseRefusal extracts a refusal from the server's error. It works whatever the server's lc_messages is.
func parseRefusal(e *protocol.Error) (r refusal, found bool) {
	const invalidText protocol.SQLState = "22P02"
	parts := refusalPattern.FindStringSubmatch(e.Message + " " + e.Detail)
	if e.Code != invalidText || parts == nil {
		return r, false
	}
	subject, err := hex.DecodeString(parts[2])
	return refusal{reason: reason(parts[1]), subject: string(subject)}, err == nil
}

// describe returns the error that the client gets in place of the server's.
func (r refusal) describe() *protocol.Error {
	const (
		blind  = "It would see only the upstream's replication slots and connections, and none of the relay's."
		remedy = "Use the views and the slot functions in a plain SELECT, " +
			"or connect to the upstream to work on its own slots."
	)
	unsupported := func(format string, args ...any) *protocol.Error {
		return protocol.Errorf(protocol.FeatureNotSupported, format, args...)
	}
	switch r.reason {
	case inCommand:
		return unsupported("%s cannot use replication slots or pg_stat_replication through the relay", r.subject).
			WithDetail(blind).WithHint(remedy)
	case inStoredCode:
		return unsupported("%q uses replication slots or pg_stat_replication, so it cannot run through the relay", r.subject).
			WithDetail(blind).WithHint(remedy)
	case storedUnchecked:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot tell whether the statement's functions and views use replication slots").
			WithDetail("The relay could not read their definitions on a second connection: %s.", r.subject).
			WithHint("Let the role have one more connection, and read pg_proc and pg_rewrite.")
	case tooLong:
		return unsupported("SQL that names %s must be at most 1 MB long to go through the relay", r.subject).
			WithDetail(blind).
			WithHint("Send that statement by itself.")
	case afterCall:
		return unsupported("cannot read pg_replication_slots through the relay " +
			"before an earlier call of a slot function is complete").
			WithDetail("It would show the relay's slots as they were before the call.").
			WithHint("Send it as a query of its own, once the call's result has arrived.")
	case tooManyPrepared:
		return protocol.Errorf(protocol.ConfigurationLimitExceeded,
			"a session can have at most %d prepared statements that see the relay", maxPrepared).
			WithHint("Close or deallocate some of them.")
	case changesOfRelays:
		return unsupported("cannot get or peek at the changes of replication slot %q in this way", r.subject).
			WithDetail("The slot is in the relay, which must know the call's arguments before the query runs.").
			WithHint("On an ordinary connection, send SELECT ... FROM the function as a query of its own, with no column " +
				"or subquery in the arguments. Or put the slot back on the upstream with walrelay slot release.")
	case superseded:
		return unsupported("cannot run a call for a slot's changes after a later one in the same session").
			WithHint("Fetch from its cursor or portal before the next call, in the same transaction.")
	case failed:
		cause := protocol.Errorf(protocol.InternalError, "could not read a slot's changes")
		_ = json.Unmarshal([]byte(r.subject), cause) // Only a client's own imitation is malformed.
		return cause
	case changesOfOwn:
		return protocol.Errorf(protocol.ObjectInUse, "replication slot name %q belongs to the relay", r.subject)
	default:
		return unsupported("%s cannot be used in this way through the relay", r.subject).WithDetail(blind).
			WithHint("Leave out the database's name, write SELECT * FROM f(...) for (f(...)).*, nest at most %d calls, "+
				"and take slots' names from pg_replication_slots.", maxNesting)
	}
}
