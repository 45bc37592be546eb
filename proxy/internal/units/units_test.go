package units

import (
	"fmt"
	"math"
	"testing"
	"time"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "1.5h": 90 * time.Minute, "1 hour 5s": time.Hour + 5*time.Second,
		"1.005s": 1005 * time.Millisecond,
	} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("%s: got %s, %v", text, got, err)
		}
	}
}

// FuzzParseDuration checks that nothing overflows, and that both ways to write a duration read back.
func FuzzParseDuration(f *testing.F) {
	for _, seed := range []string{
		"0", "30", "1h30min", "1.5 days", "364d23h59min59s999ms999us", "0.5us", "1M", "15250w", "15251w", "-1s",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		d, err := ParseDuration(text)
		if d < 0 || err != nil && d != 0 {
			t.Fatalf("got %d, %v", d, err)
		}
		if d > MaxDelay { // Far beyond that, a float lacks the digits for microseconds.
			return
		}
		if again, err := ParseDuration(FormatDuration(d)); again != d.Truncate(time.Microsecond) || err != nil {
			t.Errorf("%d came back as %d, %v", d, again, err)
		}
		if again, err := ParseMilliseconds(FormatMilliseconds(d)); again != d.Truncate(time.Millisecond) || err != nil {
			t.Errorf("%d came back from SHOW as %d, %v", d, again, err)
		}
	})
}

// FuzzParseSize checks that nothing overflows, and that a size reads back as bytes.
func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{
		"0", "64", "1.5 GB", "1GiB512MB", "8388607TB", "8388608TB", "9223372036854775807B", "1e3kB",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if size > math.MaxInt64 || err != nil && size != 0 {
			t.Fatalf("got %d, %v", size, err)
		}
		if again, err := ParseSize(fmt.Sprint(size, "B")); again != size || err != nil {
			t.Errorf("%d came back as %d, %v", size, again, err)
		}
	})
}
