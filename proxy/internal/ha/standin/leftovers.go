package standin

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// leftoverInterval is how often a stand-in looks whether its predecessor's walsender has gone.
const leftoverInterval = 250 * time.Millisecond

// leftovers keeps a consumer from voting twice. A stand-in's walsender outlives a failed link, a power cut and the
// relay that a mirror has replaced, and goes on counting until its timeout. It is safe for concurrent use.
type leftovers struct {
	Options
	// ours reports whether a process on the upstream is that of a running stand-in.
	ours func(pid uint32) bool
	// until is when the last walsender that may have been left over has timed out.
	until atomic.Pointer[time.Time]
}

// suspect notes that a walsender may have been left over just now.
func (l *leftovers) suspect() { l.until.Store(new(time.Now().Add(upstream.StandInTimeout))) }

// await returns once no walsender with a name can be left over, or ctx ends. Where a commit needs only one
// vote it returns at once, since the same vote twice then does no harm.
func (l *leftovers) await(ctx context.Context, name string) {
	for ctx.Err() == nil && l.Cluster.Synchrony().Standbys.Count > 1 && time.Now().Before(*l.until.Load()) {
		if l.seesNone(ctx, name) {
			return
		}
		notify.Pause(ctx, leftoverInterval, nil)
	}
}

// seesNone asks the upstream. It returns false if the relay's role may not run SQL there.
func (l *leftovers) seesNone(ctx context.Context, name string) bool {
	conn, err := l.Dialer.To(upstream.Target{Mode: upstream.Ordinary}).Dial(ctx, upstream.ForControl)
	if err != nil {
		return false
	}
	defer conn.Close()
	walsenders, err := conn.Walsenders()
	for pid, applicationName := range walsenders {
		if strings.EqualFold(applicationName, name) && !l.ours(pid) {
			return false
		}
	}
	return err == nil
}
