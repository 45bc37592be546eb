package monitor

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/walrelay/walrelay/proxy/admin"
)

// visible returns a page's text, with one space for any run of tags and spaces.
func visible(page string) string {
	return regexp.MustCompile(`(<[^>]*>|\s)+`).ReplaceAllString(page, " ")
}

func outline(n *node) string {
	var children []string
	for _, child := range n.Children {
		children = append(children, outline(child))
	}
	if children == nil {
		return n.Name
	}
	return fmt.Sprintf("%s(%s)", n.Name, strings.Join(children, ", "))
}

func TestEachConsumerHangsUnderWhatServesIt(t *testing.T) {
	root, _ := newTree(&snapshot{Status: healthy()}, new(history))
	equal(t, "tree", outline(root),
		"db1:5432(hub(WAL(archive, away, standby1), hub_f1(reports), Not served from the spool(json)), db2:5432)")
	root, _ = newTree(&snapshot{Status: admin.Status{Name: "new", Upstream: admin.Upstream{Address: "db"}}}, new(history))
	equal(t, "a new relay", outline(root), "db(new)")
}

func TestPageOfAHealthyRelay(t *testing.T) {
	page := siteOf(t, healthy()).get(t, "/")
	contains(t, visible(page), "hub no problems", "10 GB of 40 GB, set by spool.max_size",
		"Needed by consumers 4.0 GB", "xmin standby1 900",
		"Closed gates reports delayed 1h 2.0 GB not due yet", "away slot no consumer for 1min",
		"1.0 MB 1s late peak 1.0 MB")
	lacks(t, page, "//", "ZgotmplZ")
}

func TestPageAndMetricsShowTheRelaysProblemsAndNoOthers(t *testing.T) {
	remedy := strings.Repeat("r", 2*maxLabelLength)
	s := siteOf(t, changed(func(s *admin.Status) {
		s.Upstream.Warning = "beware"
		s.Problems = []admin.Problem{
			{
				Kind: admin.KindSlotLost, Level: admin.Failure, Subject: "slot s",
				Cause: "cause", Detail: "detail", Remedy: remedy,
			},
		}
	}))
	page := s.get(t, "/")
	contains(t, visible(page), "hub 1 problem", "slot s cause slot_lost detail "+remedy)
	contains(t, page, `<li class="bad"><b>slot s`)
	lacks(t, page, "beware")
	hasSeries(t, s.get(t, "/metrics"), `problems{level="failure"} 1`, `problems{level="warning"} 0`,
		`problem{cause="cause",kind="slot_lost",level="failure",remedy="`+remedy+`",subject="slot s"} 1`)
}

func TestUsersTextStaysText(t *testing.T) {
	const text = "\"><img src=x>\xff\u202e\x1b"
	page := siteOf(t, changed(func(s *admin.Status) {
		s.Problems = []admin.Problem{{Subject: text, Cause: text, Detail: text, Remedy: text + strings.Repeat("x", mb)}}
		s.Consumers[0].ApplicationName, s.Consumers[1].ApplicationName, s.Oldest.XminHolder = text, text, text
		s.Feeds[0].Database, s.Feeds[0].Publications, s.Slots[0].Note = text, []string{text}, text
	})).get(t, "/")
	equal(t, "escaped copies", strings.Count(page, "&#34;&gt;&lt;img src=x&gt;\uFFFD\uFFFD\uFFFD"), 10)
	equal(t, "valid, and short", utf8.ValidString(page) && len(page) < 20_000, true)
	lacks(t, page, "<img")
}

func TestACrowdedPageKeepsTheWorst(t *testing.T) {
	s := crowded(1000)
	s.Slots[4].State = admin.Invalidated
	page := visible(siteOf(t, s).get(t, "/"))
	contains(t, page, "sub_0 slot invalidated", "sub_999 slot", "away slot", "And 805 more slots")
	lacks(t, page, "sub_1 slot")
}

func TestTimeUntilFull(t *testing.T) {
	for want, c := range map[string]struct {
		rate           int64
		maxSize, free  uint64
		elapsedSeconds int
	}{
		"full in 8h32min":  {mb, 40 * gb, 90 * gb, 600},
		"full in 17min4s":  {mb, 40 * gb, gb, 600},
		"full in 34min8s":  {mb, 0, 2 * gb, 600},
		"full in over 30d": {1, 40 * gb, 90 * gb, 600},
		"not growing":      {-mb, 40 * gb, 90 * gb, 600},
		"at its limit":     {mb, 9 * gb, 90 * gb, 600},
		"measuring growth": {mb, 40 * gb, 90 * gb, 10},
	} {
		var past history
		s := changed(func(s *admin.Status) { s.Spool.MaxSizeBytes, s.Spool.FreeBytes = c.maxSize, c.free })
		for second := -c.elapsedSeconds; second <= 0; second += 5 {
			// What is older than growthSpan stands still, and must not count.
			s.Spool.SizeBytes = uint64(10*gb + c.rate*int64(max(second, -300)))
			past.add(&snapshot{Status: s, at: time.Unix(int64(second), 0)})
		}
		equal(t, "outlook", newSpoolCard(s, &past).Outlook.Text, want)
	}
}

func TestThePageDrawsWhatHappenedWhileNobodyLooked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		s := startSite(t, func() (admin.Status, error) {
			return changed(func(s *admin.Status) {
				if time.Since(began) == 5*time.Minute {
					s.Slots[2].Progress = behind(700 * mb)
				}
			}), nil
		})
		pass(10 * time.Minute)
		contains(t, s.get(t, "/"), "peak 700 MB", `<polyline points="60,40 119,40 120,0 121,40 180,40"/>`)
		pass(11 * time.Minute)
		lacks(t, s.get(t, "/"), "peak 700 MB")
	})
}

func TestHistoryIsBounded(t *testing.T) {
	var past history
	for i := range 1000 {
		s := healthy()
		s.Consumers[1].PID, s.Slots = uint32(i+1), append(s.Slots, s.Slots[0])
		past.add(&snapshot{Status: s, at: time.Unix(0, 0).Add(time.Duration(i) * minInterval)})
	}
	equal(t, "samples", len(past.times), 181)
	equal(t, "samples of a slot", len(past.lags[subject{slot: "away"}]), 181)
	equal(t, "subjects", len(past.lags), 6)
}

func BenchmarkPageOf1000Slots(b *testing.B) {
	h, now := pageHandler{source: new(sampler)}, snapshot{Status: crowded(1000), at: time.Now()}
	for i := range 200 {
		for j := range now.Slots {
			now.Slots[j].LagBytes = uint64(i*j%7) * mb
		}
		now.at = now.at.Add(minInterval)
		h.source.history.add(&now)
	}
	for b.Loop() {
		h.drawn = nil
		if _, err := h.draw(&now); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(float64(len(h.page)), "bytes")
}
