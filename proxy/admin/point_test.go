package admin

import (
	"testing"
	"time"
)

func TestParsePoint(t *testing.T) {
	now := time.Date(2026, 3, 4, 12, 0, 0, 0, time.FixedZone("", 3600))
	for text, want := range map[string]string{
		"16/B374D848":                      "16/B374D848",
		"now":                              "2026-03-04T11:00:00Z",
		"10min ago":                        "2026-03-04T10:50:00Z",
		"-1h30min":                         "2026-03-04T09:30:00Z",
		"1 hour 5 minutes ago":             "2026-03-04T09:55:00Z",
		"2d":                               "2026-03-02T11:00:00Z",
		"11:05":                            "2026-03-04T10:05:00Z",
		"11:05:06.5Z":                      "2026-03-04T11:05:06.5Z",
		"2026-01-02":                       "2026-01-01T23:00:00Z",
		"2026-01-02 03:04":                 "2026-01-02T02:04:00Z",
		"2026-01-02 03:04:05.678901-08":    "2026-01-02T11:04:05.678901Z",
		"2026-01-02 03:04:05 +0530":        "2026-01-01T21:34:05Z",
		"2026-01-02 03:04:05.678 UTC":      "2026-01-02T03:04:05.678Z",
		"2026-01-02T03:04:05.000001+05:30": "2026-01-01T21:34:05.000001Z",

		"": "", "0": "", "0/0": "", "10": "", "25:00": "", "01/02/2026": "", "2026-02-30": "",
		"2026-01-02 03:04:05 CST": "", "0001-01-01": "",
	} {
		point, err := ParsePoint(text, now)
		got := point.Time.UTC().Format(time.RFC3339Nano)
		if err != nil {
			got = ""
		} else if point.LSN != 0 {
			got = point.LSN.String()
		}
		if got != want {
			t.Errorf("%q: got %q, %v", text, got, err)
		}
		again, _ := ParsePoint(point.String(), now)
		if err == nil && (again.LSN != point.LSN || !again.Time.Equal(point.Time)) {
			t.Errorf("%q came back as %s", text, again)
		}
	}
}

// FuzzParsePoint checks that a point has an LSN or a time, and reads back as it is printed.
func FuzzParsePoint(f *testing.F) {
	seeds := []string{
		"16/B374D848", "now", "1h 5min ago", "-2d", "11:05:06.5Z", "2026-01-02", "2026-01-02T03:04:05.000001+05:30",
		"03:04 UTC",
	}
	for _, seed := range seeds {
		f.Add(seed)
	}
	now := time.Date(2026, 3, 4, 12, 0, 0, 0, time.FixedZone("", 3600))
	f.Fuzz(func(t *testing.T, text string) {
		point, err := ParsePoint(text, now)
		if err != nil {
			return
		}
		if (point.LSN == 0) == point.Time.IsZero() {
			t.Fatalf("got %+v", point)
		}
		// The local zone can shift such a year out of what the format can write.
		if year := point.Time.Year(); point.LSN == 0 && (year < 1980 || year > 9998) {
			return
		}
		again, err := ParsePoint(point.String(), now)
		if err != nil || again.LSN != point.LSN || !again.Time.Equal(point.Time.Truncate(time.Microsecond)) {
			t.Errorf("%s came back as %s, %v", point, again, err)
		}
	})
}
