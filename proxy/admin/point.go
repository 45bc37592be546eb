package admin

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// Point is a place in the spool. It has an LSN or a time.
type Point struct {
	LSN  protocol.LSN `json:"lsn,omitzero"`
	Time time.Time    `json:"time,omitzero"`
}

// ParsePoint parses an LSN, or a time in any form that ParseTime takes.
func ParsePoint(text string, now time.Time) (Point, error) {
	if !strings.Contains(text, "/") {
		t, err := ParseTime(text, now)
		return Point{Time: t}, err
	}
	lsn, err := protocol.ParseLSN(text)
	if err != nil || lsn == 0 {
		return Point{}, fmt.Errorf("invalid LSN %q; write it as in 16/B374D848", text)
	}
	return Point{LSN: lsn}, nil
}

// String formats the point so that ParsePoint can parse it.
func (p Point) String() string {
	if p.Time.IsZero() {
		return p.LSN.String()
	}
	return p.Time.Local().Format("2006-01-02 15:04:05.000000Z07:00")
}

// ParseTime parses a timestamp as PostgreSQL or RFC 3339 writes it, a time of day (today's), "now", or a relative time
// such as "10min ago". A time without an offset is in the zone of now.
func ParseTime(text string, now time.Time) (time.Time, error) {
	text = strings.TrimSpace(text)
	if text == "now" {
		return now, nil
	}
	if ago, err := units.ParseDuration(strings.TrimSuffix(strings.TrimPrefix(text, "-"), " ago")); err == nil && ago > 0 {
		return now.Add(-ago), nil
	}
	// Only UTC and GMT are accepted as abbreviations. Any other can mean several zones.
	plain := strings.NewReplacer(" UTC", "Z", " GMT", "Z", "T", " ", " +", "+", " -", "-").Replace(text)
	for _, candidate := range []string{plain, now.Format("2006-01-02 ") + plain, plain + " 00:00"} {
		for _, clock := range []string{"15:04:05", "15:04"} {
			for _, zone := range []string{"", "Z07", "Z07:00", "Z0700"} {
				t, err := time.ParseInLocation("2006-01-02 "+clock+zone, candidate, now.Location())
				if err == nil && t.Unix() > 0 {
					return t, nil
				}
			}
		}
	}
	return time.Time{}, fmt.Errorf(`invalid time %q; write it as in "%s", "14:05" or "10min ago"`,
		text, now.Format("2006-01-02 15:04:05-07"))
}

// Duration is a time.Duration that JSON has as a number of seconds.
type Duration time.Duration

// ParseDelay reads a slot's delay, such as 1h30min.
func ParseDelay(text string) (Duration, error) {
	d, err := units.ParseDelay(text)
	return Duration(d), err
}

// String formats the duration so that ParseDelay can parse it.
func (d Duration) String() string { return units.FormatDuration(time.Duration(d)) }

// MarshalJSON writes seconds.
func (d Duration) MarshalJSON() ([]byte, error) { return json.Marshal(time.Duration(d).Seconds()) }

// UnmarshalJSON reads seconds, to the microsecond.
func (d *Duration) UnmarshalJSON(data []byte) error {
	var seconds float64
	err := json.Unmarshal(data, &seconds)
	*d = Duration(time.Duration(math.Round(seconds*1e6)) * time.Microsecond)
	return err
}
