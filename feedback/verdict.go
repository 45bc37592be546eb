package feedback

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// LoginOutcome is what an attempt to log in on the upstream says about a role.
type LoginOutcome int

const (
	// LoginAdmitted means that the role has logged in.
	LoginAdmitted LoginOutcome = iota
	// LoginRefused means that the upstream has turned the role away.
	LoginRefused
	// LoginUndecided means that the upstream is up, and did not get as far as judging the role.
	LoginUndecided
	// LoginUnanswered means that the upstream seems to be down.
	LoginUnanswered
)

// crashShutdown is the SQLSTATE with which a server ends its sessions after one of them has crashed.
const crashShutdown protocol.SQLState = "57P02"

// JudgeLogin classifies a failed login by its SQLSTATE. A login event trigger can raise
// any code, so one that is not known to mean something else is a refusal.
func JudgeLogin(code protocol.SQLState) LoginOutcome {
	switch code {
	case protocol.ConnectionFailure, protocol.CannotConnectNow, protocol.AdminShutdown, crashShutdown:
		return LoginUnanswered
	case "", protocol.UnableToConnect, protocol.TooManyConnections:
		return LoginUndecided
	default:
		return LoginRefused
	}
}

// maxRecheckInterval keeps the interval plus the lifetime of a verdict within a minute.
const maxRecheckInterval = 20 * time.Second

// RecheckInterval returns how often the relay asks the upstream to confirm its stored verdicts, each of which says that
// the upstream has admitted a role. timeout is upstream.timeout, or zero if that is not set.
func RecheckInterval(timeout time.Duration) time.Duration {
	if timeout == 0 {
		return maxRecheckInterval
	}
	return min(timeout/3, maxRecheckInterval)
}

// LoginLapsed reports whether a verdict that was last confirmed at that time is too old to count at upAt, when the
// upstream was known to be up. A verdict outlasts one recheck that decides nothing, and does not age in an outage.
func LoginLapsed(confirmed, upAt time.Time, interval time.Duration) bool {
	age := upAt.Sub(confirmed)
	// A verdict from the future shows that the clock was set back, and its age is unknown.
	return age.Abs() >= 2*interval
}

// maxSuspension is how long a verdict that does not count is kept, in case its role is admitted again.
const maxSuspension = 7 * 24 * time.Hour

// RefusalIsFinal reports whether a refusal deletes a verdict, because its password or its database is gone. Any other
// only suspends it: the server may be short of memory, or an operator may take a change of rights back.
func RefusalIsFinal(code protocol.SQLState) bool {
	return code == protocol.InvalidPassword || code == protocol.InvalidCatalogName
}

// SuspensionIsFinal reports whether a verdict that the upstream still does not confirm has been
// suspended for long enough to be deleted. The time of the suspension is zero if there is none.
func SuspensionIsFinal(suspended, now time.Time) bool {
	return !suspended.IsZero() && now.Sub(suspended) >= maxSuspension
}
