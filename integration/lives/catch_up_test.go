package lives

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// final is how long a hold or an error must last to end a history. The relay lifts some holds by itself.
	final = 3 * time.Second
	// hopeless is how long the relayed subscriber may fail with an error that nothing excuses.
	hopeless = 20 * time.Second
)

// progress is how far a subscriber is on its way to a row of the table marker.
type progress struct {
	// arrived says that the subscriber has the marker, and that all its tables are ready.
	arrived bool
	copying bool
}

func (s *subscriber) progress(marker int) progress {
	flags := s.exec(fmt.Sprintf(`SELECT EXISTS (SELECT FROM marker WHERE n >= %d) AND bool_and(srsubstate = 'r'),
		bool_or(srsubstate NOT IN ('s', 'r')) FROM pg_subscription_rel`, marker))
	return progress{arrived: strings.HasPrefix(flags, "t"), copying: strings.HasSuffix(flags, "t")}
}

// mark inserts a row into the publisher's table marker, and returns the row's number.
func (l *life) mark() int {
	l.markers++
	l.publisher.exec(fmt.Sprintf("INSERT INTO marker VALUES (%d)", l.markers))
	return l.markers
}

// catchUp waits until both subscribers have all that was written, and then returns undecided.
// If one of them will never get there, it returns the outcome that ends the history, and its cause.
func (l *life) catchUp() (o outcome, cause string) {
	l.awaited = l.mark()
	began := time.Now()
	var hold, directError, relayedError streak
	l.w.Eventually(func() error {
		direct, relayed := l.direct.progress(l.awaited), l.relayed.progress(l.awaited)
		if direct.arrived && relayed.arrived {
			return nil
		}
		// An idle worker looks at its tables only once a second, unless something arrives.
		l.mark()
		slot := l.relayedSlot()
		hold.observe(holdCause(slot), !relayed.arrived && !relayed.copying)
		if time.Since(began) > final/10 {
			log := l.lane.subscriber.Log()
			directError.observe(lastError(log, directName), !direct.arrived)
			relayedError.observe(lastError(log, relayedName), !relayed.arrived)
		}
		switch {
		case directError.lasted(final):
			o, cause = directStuck, directError.text
		case !direct.arrived:
			return fmt.Errorf("the direct subscriber has %+v", direct)
		case hold.lasted(final):
			o, cause = held, hold.text
		case relayedError.lasted(final) && l.mayAskTooEarly() && missingPublication.MatchString(relayedError.text):
			o, cause = relayedStuck, relayedError.text
		case relayedError.lasted(final) && l.isRefusal(relayedError.text):
			o, cause = refused, relayedError.text
		case relayedError.lasted(hopeless):
			l.t.Fatalf("only the relayed subscriber is stuck: %s", relayedError.text)
		default:
			return fmt.Errorf("the relayed subscriber has %+v, and its slot is %+v with the gate %+v", relayed, slot, slot.Gate)
		}
		return nil
	})
	if state := l.relayedSlot().State; o == undecided && state != admin.Owned && state != admin.TakingOver {
		l.t.Fatalf("the relayed slot is %s, so no feed is tested", state)
	}
	return o, cause
}

func (l *life) relayedSlot() admin.Slot {
	slots := l.relay.Status().Slots
	i := slices.IndexFunc(slots, func(s admin.Slot) bool { return s.Name == relayedName })
	if i < 0 {
		l.t.Fatalf("the relay has no slot %s", relayedName)
	}
	return slots[i]
}

func holdCause(slot admin.Slot) string {
	if slot.Gate == nil || slot.Gate.Hold == nil {
		return ""
	}
	return slot.Gate.Hold.Cause
}

// mayAskTooEarly reports whether the subscriptions name a publication that may be younger than their backlog,
// on a version that fails on it. The failure depends on the lag, so it can strike the relayed subscriber
// alone.
func (l *life) mayAskTooEarly() bool {
	return l.w.Version < 18 && l.asksTooEarly(l.step, l.steps[l.step].after)
}

var (
	missingPublication = regexp.MustCompile(`publication "\w+" does not exist`)
	streamError        = regexp.MustCompile(
		`^could not (?:start WAL streaming|receive data from WAL stream): (?:ERROR|FATAL): +(.+)`)
)

// isRefusal reports whether a worker's error comes from the relay itself, and not from the publisher. An error
// that the slot is active does not count.
func (l *life) isRefusal(workerError string) bool {
	match := streamError.FindStringSubmatch(workerError)
	return match != nil && !strings.Contains(match[1], "is active") && !strings.Contains(l.lane.publisher.Log(), match[1])
}

// streak measures how long the same hold or error has been seen without a break.
type streak struct {
	text  string
	since time.Time
}

func (s *streak) observe(text string, counts bool) {
	if !counts {
		text = ""
	}
	if withoutNumbers(text) != withoutNumbers(s.text) {
		s.since = time.Now()
	}
	s.text = text
}

func (s *streak) lasted(d time.Duration) bool { return s.text != "" && time.Since(s.since) >= d }

var numbers = regexp.MustCompile(`\b[0-9A-F]+/[0-9A-F]+\b|\b\d+\b`)

// withoutNumbers replaces LSNs and IDs, so that messages which differ only in those compare equal.
func withoutNumbers(text string) string { return numbers.ReplaceAllString(text, "N") }

var logLine = regexp.MustCompile(`(?m)^(\S+ \S+ \S+) \[(\d+)\] (LOG|ERROR): +(.*)$`)

// lastError returns the latest error of a subscription's workers, if it is at most a second old: a stuck
// worker fails more often than that. Workers are matched by PID, since only their first log line names the
// subscription.
func lastError(log, subscription string) (text string) {
	const tail = 32 << 10
	workers := map[string]bool{}
	for _, line := range logLine.FindAllStringSubmatch(log[max(0, len(log)-tail):], -1) {
		stamp, pid, severity, message := line[1], line[2], line[3], line[4]
		if strings.HasSuffix(message, "has started") {
			workers[pid] = strings.Contains(message, `subscription "`+subscription+`"`)
		}
		at, err := time.Parse("2006-01-02 15:04:05.000 MST", stamp)
		if err == nil && severity == "ERROR" && workers[pid] && time.Since(at) < time.Second {
			text = message
		}
	}
	return text
}
