// Package copywatch finds out when the table copies in a database are over. From then on, the transactions of its slots
// may be grouped for parallel apply. It does so for every slot, since an operator may ask for that only once there is
// a backlog. See feedback.CopyFree.
package copywatch

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// The pause between two looks doubles between these for as long as a doubt remains.
const minPause, maxPause = time.Second, 16 * time.Second

// Watcher is the job.
type Watcher struct {
	Copies  slots.TableCopies
	Cluster *cluster.Cluster
	Control *cluster.Control
	Log     *zap.Logger
}

// Run looks until ctx ends.
func (w Watcher) Run(ctx context.Context) {
	for pause := minPause; notify.Pause(ctx, pause, nil); {
		pause = min(2*pause, maxPause)
		// A subscriber asks no older server for parallel streaming.
		if w.Cluster.MajorVersion() < 16 || w.settleAll(ctx) {
			pause = minPause
		}
	}
}

func (w Watcher) settleAll(ctx context.Context) (all bool) {
	all = true
	for _, doubt := range w.Copies.Doubts() {
		settled, err := w.settle(ctx, doubt)
		if err != nil {
			w.Log.Debug("could not look for table copies", zap.String("database", doubt.Database), zap.Error(err))
		}
		all = all && settled
	}
	return all
}

func (w Watcher) settle(ctx context.Context, doubt slots.Doubt) (settled bool, err error) {
	conn, err := w.Control.Logical(ctx, catalog.FeedKey{Database: doubt.Database})
	if err != nil {
		return false, err
	}
	since, err := conn.EndOfTableCopies()
	conn.Close()
	if err != nil || since == 0 {
		return false, err
	}
	return true, w.Copies.Settle(doubt, since)
}
