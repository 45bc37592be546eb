package monitor

import (
	"bytes"
	_ "embed" // The page needs no file beside the program.
	"html/template"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/admin"
)

// These limits keep the page readable and cheap to draw, with any number of slots and any length of text.
const (
	maxLeaves     = 200
	maxProblems   = 20
	maxGates      = 6
	maxTextLength = 1000
)

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	pageStyle []byte
	//go:embed page.js
	pageScript []byte
)

// pageTemplate is parsed on first use, so that the program's other commands do not pay for it.
var pageTemplate = sync.OnceValue(func() *template.Template {
	text := func(s string) string { return clip(s, maxTextLength) }
	return template.Must(template.New("page").Funcs(template.FuncMap{"text": text, "span": span}).Parse(pageSource))
})

// tone is how much something needs an operator. Its name is a class in page.css.
type tone int

const (
	plain tone = iota
	good
	notable
	warning
	bad
)

func (t tone) String() string { return [...]string{"plain", "good", "notable", "warning", "bad"}[t] }

type badge struct {
	Text string
	Tone tone
}

// problem is an entry of the relay's list, with the tone of its level.
type problem struct {
	admin.Problem
	Tone tone
}

func toned(list []admin.Problem) (problems []problem) {
	for _, p := range list {
		shown := problem{Problem: p, Tone: warning}
		if p.Level == admin.Failure {
			shown.Tone = bad
		}
		problems = append(problems, shown)
	}
	return problems
}

// capped has the first items of a list, and the number of items that were left out.
type capped[T problem | closedGate] struct {
	Shown []T
	More  int
}

func capAt[T problem | closedGate](list []T, limit int) capped[T] {
	return capped[T]{list[:min(len(list), limit)], max(0, len(list)-limit)}
}

// view is all that page.html shows.
type view struct {
	Name, Version, Time string
	Verdict             badge
	Problems            capped[problem]
	Spool               spoolCard
	Claims              []claim
	Gates               capped[closedGate]
	Tree                *node
	// Hidden counts the slots and consumers that the tree leaves out.
	Hidden int
	Span   time.Duration
}

func newView(now *snapshot, past *history) view {
	problems := toned(now.Problems)
	v := view{
		Name: now.Name, Version: now.Version, Time: now.at.UTC().Format(time.DateTime + " MST"), Span: historySpan,
		Problems: capAt(problems, maxProblems), Spool: newSpoolCard(now.Status, past),
		Claims: claims(now.Oldest), Gates: capAt(closedGates(now), maxGates),
	}
	v.Tree, v.Hidden = newTree(now, past)
	switch {
	case len(problems) > 0:
		v.Verdict = badge{plural(len(problems), "problem"), problems[0].Tone}
	case now.IsMirror():
		v.Verdict = badge{"standing by", notable}
	default:
		v.Verdict = badge{"no problems", good}
	}
	return v
}

// pageHandler serves the status page. It draws each snapshot once, however many requests ask for it.
type pageHandler struct {
	source *sampler

	mu    sync.Mutex
	drawn *snapshot
	page  []byte
}

func (h *pageHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	now, err := h.source.get(r.Context())
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	page, err := h.draw(now)
	if err != nil {
		h.source.log.Error("could not draw the status page", zap.Error(err))
		http.Error(w, "could not draw the page; the relay's log says why", http.StatusInternalServerError)
		return
	}
	asset("text/html", page).ServeHTTP(w, r)
}

func (h *pageHandler) draw(now *snapshot) ([]byte, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.drawn == nil || now.at.After(h.drawn.at) {
		var page bytes.Buffer
		if err := pageTemplate().Execute(&page, newView(now, &h.source.history)); err != nil {
			return nil, err
		}
		h.drawn, h.page = now, bytes.Map(printable, page.Bytes())
	}
	return h.page, nil
}

func asset(kind string, content []byte) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", kind+"; charset=utf-8")
		_, _ = w.Write(content) // An error means that the client has left.
	})
}
