package mirror

import (
	"fmt"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q lacks %q", text, part)
		}
	}
}

func openSpool(t *testing.T) *spool.Spool {
	t.Helper()
	store, err := spool.Open(t.TempDir(), spool.Options{Log: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	return store
}

// newDialer returns a dialer that the tests never dial with.
func newDialer(t *testing.T, name protocol.SlotName) *upstream.Dialer {
	t.Helper()
	dialer, err := upstream.NewDialer("host=127.0.0.1 user=replicator password=unused", name)
	must(t, err)
	return dialer
}

// noSlots stands in for the relay's slots.
type noSlots struct{}

func (noSlots) PlaceMirror(protocol.SlotName) (protocol.LSN, error) { return 0, nil }
func (noSlots) Retains(protocol.SlotName) bool                      { return true }

func newSource(t *testing.T) *Source {
	t.Helper()
	store := openSpool(t)
	p, err := pair.Open(config.Mirror{WaitFor: "second"}, store, zap.NewNop())
	must(t, err)
	return &Source{
		Pair: p, Spool: store, Slots: noSlots{}, Feeds: &feeds.Set{}, Dialer: newDialer(t, "first"), Release: "v2",
	}
}

// ask sends a command as the relay's own role, and returns the reply's bytes and the error as text.
func ask(t *testing.T, c *Conversation, format string, args ...any) string {
	t.Helper()
	reply, err := c.Run(t.Context(), sender.Consumer{}, "replicator", keyword+fmt.Sprintf(format, args...))
	return fmt.Sprintf("%s %v", reply, err)
}

const poll = `{"sync":{"has":{}}}`

func TestAMirrorGetsNothingBeforeItsHello(t *testing.T) {
	s := newSource(t)
	c := s.NewConversation()
	contains(t, ask(t, c, poll), "must begin with a hello")
	contains(t, ask(t, c, `{"feed":{"id":1}}`), "must begin with a hello")
	contains(t, ask(t, c, `{`), "invalid command")
	contains(t, ask(t, c, `{"protocol":1,"name":"first_f1"}`), "cannot have the name")
	contains(t, ask(t, c, `{"protocol":1,"name":"second","lineage":2}`), "from another relay")
	_, err := c.Run(t.Context(), sender.Consumer{}, "other", keyword+`{"protocol":1,"name":"second"}`)
	contains(t, fmt.Sprint(err), "own role")
	contains(t, ask(t, c, poll), "must begin with a hello")

	contains(t, ask(t, c, `{"protocol":1,"name":"second"}`), `{"protocol":1,"release":"v2","name":"first","lineage":`)
	if s.Pair.Status().Connected || s.Pair.Role().State != feedback.RoleSingle {
		t.Error("a hello has enrolled the mirror")
	}
	contains(t, ask(t, c, poll), `"waits":true`)
	if !s.Pair.Status().Connected || s.Pair.Role().State != feedback.RolePaired {
		t.Error("a poll has not enrolled the mirror")
	}
	contains(t, ask(t, c, `{"generation":1,"feed":{"id":1}}`), "the feed has ended")
	contains(t, ask(t, c, `{}`), "unknown command")
	contains(t, ask(t, s.NewConversation(), poll), "must begin with a hello")
}

func TestAMirrorOfAnotherVersionIsRefusedButItsNoticeCounts(t *testing.T) {
	for cause, fields := range map[string]string{
		"an earlier release's mirror protocol":            `"sync":{"has":{"run":1,"writes":1}}`,
		`version 2 of the mirror protocol (release "v3")`: `"protocol":2,"release":"v3","stamp":"of another form"`,
	} {
		s := newSource(t)
		c, lineage := s.NewConversation(), s.Pair.Role().Lineage
		contains(t, ask(t, c, `{"name":"second","lineage":%d,%s}`, lineage, fields), "08P01", cause, upgradeHint)
		contains(t, ask(t, c, poll), "must begin with a hello")
		contains(t, s.Pair.Status().Problem, cause, upgradeHint)
		if s.Pair.Status().Connected || s.Pair.WALCeiling() != 0 {
			t.Errorf("%s: the mirror counts as present", cause)
		}

		ask(t, c, `{"name":"second","lineage":%d,"generation":1,"replace":true,%s}`, lineage, fields)
		contains(t, fmt.Sprint(s.Pair.MayServe()), "was replaced")
	}
}

// TestAHelloKeepsTheFieldsThatEveryVersionReads also shows that a hello has no field that an earlier release would
// take for a poll.
func TestAHelloKeepsTheFieldsThatEveryVersionReads(t *testing.T) {
	role := catalog.Role{Role: feedback.Role{Lineage: 7, Generation: 1}}
	notice := hello{introduction: introduce("second", role, "v2")}
	notice.Replace = true
	const want = `WALRELAY_MIRROR {"protocol":1,"release":"v2",` +
		`"name":"second","lineage":7,"generation":1,"replace":true}`
	if got := notice.command(); got != want {
		t.Errorf("got %s", got)
	}
}

func TestAMirrorJudgesTheAnswerToItsHello(t *testing.T) {
	own := hello{introduction: introduce("second", catalog.Role{}, "v2")}
	judge := func(rows [][]string, err error) string {
		refusal := protocol.Describe(own.checkAnswer(rows, err))
		return refusal.Message + refusal.Hint
	}
	must(t, own.checkAnswer([][]string{{`{"protocol":1,"release":"v2.1","name":"first"}`}}, nil))
	contains(t, judge([][]string{{`{"protocol":2,"release":"v3"}`}}, nil), "version 2", "version 1", upgradeHint)
	contains(t, judge(nil, protocol.Errorf(protocol.FeatureNotSupported, "unknown")), "earlier release", upgradeHint)
	contains(t, judge(nil, protocol.Errorf(protocol.SyntaxError, "syntax error")), "must lead to a relay")
	contains(t, judge(nil, pair.ErrOutdated), "older copy")
	contains(t, judge(nil, nil), "invalid answer")
	contains(t, judge([][]string{{}}, nil), "invalid answer")
}
