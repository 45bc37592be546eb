// Package units reads and writes sizes, durations and Booleans as postgresql.conf
// spells them. A number other than zero must have a unit.
package units

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var quantity = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?)\s*([A-Za-z]*)\s*`)

// As in PostgreSQL, a kB is 1024 bytes.
var sizeUnits = map[string]float64{
	"b": 1, "kb": 1 << 10, "mb": 1 << 20, "gb": 1 << 30, "tb": 1 << 40,
	"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
}

var durationUnits = map[string]float64{
	"us": 1e3, "ms": 1e6, "s": 1e9, "m": 60e9, "min": 60e9, "h": 3600e9, "d": 24 * 3600e9, "w": 7 * 24 * 3600e9,
	"sec": 1e9, "second": 1e9, "seconds": 1e9, "mins": 60e9, "minute": 60e9, "minutes": 60e9,
	"hour": 3600e9, "hours": 3600e9,
	"day": 24 * 3600e9, "days": 24 * 3600e9, "week": 7 * 24 * 3600e9, "weeks": 7 * 24 * 3600e9,
}

// ParseSize reads a size in bytes, such as 1GB or 1.5 TB.
func ParseSize(s string) (uint64, error) {
	n, err := parse(s, sizeUnits, "GB", "B, kB, MB, GB and TB")
	return uint64(n), err
}

// ParseDuration reads a duration, such as 30min, 1d or 1h30min.
func ParseDuration(s string) (time.Duration, error) {
	n, err := parse(s, durationUnits, "s", "us, ms, s, min, h, d and w")
	return time.Duration(math.Round(n)), err
}

func parse(s string, units map[string]float64, example, valid string) (total float64, err error) {
	if s == "0" {
		return 0, nil
	}
	for rest := s; ; {
		match := quantity.FindStringSubmatch(rest)
		if match == nil {
			return 0, fmt.Errorf("invalid value %q; write a number and a unit, as in \"30%s\"", s, example)
		}
		if match[0] == s && match[2] == "" {
			return 0, fmt.Errorf("%q has no unit; write it as in \"%s%s\" (the units are %s)", s, match[1], example, valid)
		}
		// A capital M might be meant as months.
		unit, known := units[strings.ToLower(match[2])]
		if !known || match[2] == "M" {
			return 0, fmt.Errorf("invalid value %q; write a number and one of the units %s", s, valid)
		}
		n, err := strconv.ParseFloat(match[1], 64)
		total += n * unit
		if err != nil || total >= math.MaxInt64 {
			return 0, fmt.Errorf("%q is too large", s)
		}
		rest = rest[len(match[0]):]
		if rest == "" {
			return total, nil
		}
	}
}

// ParseMilliseconds reads a PostgreSQL setting whose bare numbers are milliseconds.
func ParseMilliseconds(s string) (time.Duration, error) {
	if n, err := strconv.ParseUint(s, 10, 31); err == nil {
		return time.Duration(n) * time.Millisecond, nil
	}
	return ParseDuration(s)
}

// FormatMilliseconds writes a duration as SHOW does: in the largest unit that is exact.
func FormatMilliseconds(d time.Duration) string {
	if d == 0 {
		return "0"
	}
	for _, name := range []string{"d", "h", "min", "s"} {
		if unit := time.Duration(durationUnits[name]); d%unit == 0 {
			return fmt.Sprintf("%d%s", d/unit, name)
		}
	}
	return fmt.Sprintf("%dms", d.Milliseconds())
}

// FormatDuration writes what ParseDuration reads, such as 1h30min.
func FormatDuration(d time.Duration) (text string) {
	for _, name := range []string{"d", "h", "min", "s", "ms", "us"} {
		if unit := time.Duration(durationUnits[name]); d >= unit {
			text, d = fmt.Sprintf("%s%d%s", text, d/unit, name), d%unit
		}
	}
	return cmp.Or(text, "0")
}

// MaxDelay is the longest delay that a slot can have. The limit catches a mistyped unit.
const MaxDelay = 365 * 24 * time.Hour

// ParseDelay reads a slot's delay.
func ParseDelay(s string) (time.Duration, error) {
	d, err := ParseDuration(s)
	if err == nil && d > MaxDelay {
		return 0, fmt.Errorf("%q is too long; a delay is at most %s", s, FormatDuration(MaxDelay))
	}
	return d, err
}

// ParseBool reads true, on, yes or 1, and their opposites, in any case.
func ParseBool(s string) (bool, error) {
	switch strings.ToLower(s) {
	case "true", "t", "on", "yes", "y", "1":
		return true, nil
	case "false", "f", "off", "no", "n", "0":
		return false, nil
	}
	return false, fmt.Errorf("invalid value %q; use true or false", s)
}

// FormatSize writes a number of bytes as pg_size_pretty does.
func FormatSize(bytes uint64) string {
	names := []string{"bytes", "kB", "MB", "GB", "TB"}
	for bytes >= 10<<10 && len(names) > 1 {
		bytes, names = (bytes>>9+1)>>1, names[1:]
	}
	return fmt.Sprintf("%d %s", bytes, names[0])
}
