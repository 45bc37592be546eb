// Package clock tells how old a timestamp (a stamp) is, even after the wall clock has been set.
//
// The spool and the catalog are stamped with the time of day, since only that means anything after a restart,
// on a mirror and to an operator. Compared with a wall clock that has jumped forward, such a stamp looks older than
// it is, so delays would end early and the spool would be trimmed. This package notices each jump by the monotonic
// clock, and remembers what the wall clock read before it. A stamp that could be from either side of a jump counts as
// the younger, so nothing comes early.
//
// Stamps are not made from a clock that ignores jumps. That would stay wrong for as long as the relay runs after
// a wall clock was corrected, and all that it had stamped would be due at once at the next start.
//
// Jumps are forgotten when the process ends. To the next process, a jump is time that passed while the relay was down.
package clock

import (
	"sync"
	"time"
)

const (
	// tolerance is how far the two clocks may differ before that counts as a jump.
	tolerance = 10 * time.Millisecond
	// maxEras bounds the memory of jumps. Past it the two oldest eras are joined, which can only make stamps younger.
	maxEras = 64
)

// Past returns the instant at which a stamp was made. The result has a monotonic reading, so it can be compared with
// time.Now whatever the wall clock does. Its time of day is by the wall clock's present setting.
func Past(stamp time.Time) time.Time {
	if stamp.IsZero() {
		return stamp
	}
	process.mu.Lock()
	defer process.mu.Unlock()
	process.look()
	return process.base.Add(process.eras.instant(stamp.Round(0)) - process.base.Sub(start))
}

// Ago returns a time of day such that every stamp before it is more than d old.
func Ago(d time.Duration) time.Time {
	process.mu.Lock()
	defer process.mu.Unlock()
	return process.eras.lowestSince(process.look() - d)
}

// Steady reports whether a time has a monotonic reading. One that was read from the disk has none.
func Steady(t time.Time) bool { return t != t.Round(0) }

// start is when the process began. This package represents an instant as the monotonic time since start.
var start = time.Now()

var process = &watch{eras: eras{{origin: start.Round(0)}}, base: start}

// watch follows this process's clocks.
type watch struct {
	mu   sync.Mutex
	eras eras
	// base is a reading from the present era.
	base time.Time
}

// look reads the clocks, notes any jump, and returns the present instant.
func (w *watch) look() time.Duration {
	now := time.Now()
	// A thread can be put to sleep between its readings of the two clocks, so a jump must be seen twice.
	for seen := w.eras.present().origin; originOf(now).Sub(seen).Abs() > tolerance; now = time.Now() {
		seen = originOf(now)
	}
	instant := now.Sub(start)
	if origin := originOf(now); origin.Sub(w.eras.present().origin).Abs() > tolerance {
		w.eras, w.base = w.eras.jump(origin, instant), now
	}
	return instant
}

func originOf(now time.Time) time.Time { return now.Round(0).Add(-now.Sub(start)) }

// era is a stretch of time in which the wall clock was not set.
type era struct {
	// origin is what that wall clock would have read at the instant zero.
	origin time.Time
	// The era had ended by the instant end, and none of its stamps is after last. Both are zero for the present era.
	end  time.Duration
	last time.Time
}

// eras are in order, and end with the present one.
type eras []era

func (e eras) present() *era { return &e[len(e)-1] }

// jump begins a new era, which was first seen at that instant.
func (e eras) jump(origin time.Time, instant time.Duration) eras {
	ended := e.present()
	ended.end, ended.last = instant, ended.origin.Add(instant+tolerance)
	if len(e) >= maxEras {
		if e[0].origin.Before(e[1].origin) {
			e[1].origin = e[0].origin
		}
		if e[0].last.After(e[1].last) {
			e[1].last = e[0].last
		}
		e = e[1:]
	}
	return append(e, era{origin: origin})
}

// instant returns the latest instant at which the wall clock can have read stamp.
func (e eras) instant(stamp time.Time) time.Duration {
	latest := stamp.Sub(e.present().origin)
	for _, past := range e[:len(e)-1] {
		if !stamp.After(past.last) {
			latest = max(latest, stamp.Sub(past.origin))
		}
	}
	return latest
}

// lowestSince returns a time of day that no stamp made at that instant or later is before.
func (e eras) lowestSince(instant time.Duration) time.Time {
	origin := e.present().origin
	for _, past := range e[:len(e)-1] {
		if past.end >= instant && past.origin.Before(origin) {
			origin = past.origin
		}
	}
	return origin.Add(instant)
}
