package mirror

import (
	"cmp"
	"context"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// noticeInterval is how often a promoted mirror calls the address of the relay that it has replaced.
const noticeInterval = time.Second

// GiveNotice tells the relay that a promoted mirror has replaced to stop, whenever that relay comes back. It calls
// each of the dialer's hosts until ctx ends, or until a relay that is not its predecessor answers there, as it does
// itself. role and release are the promoted mirror's.
//
// The notice is a hello, and needs no other command. So it also stops a relay of another version.
func GiveNotice(ctx context.Context, dialer *upstream.Dialer, role catalog.Role, release string, log *zap.Logger) {
	name := cmp.Or(role.FormerName, dialer.Name()+mirrorSuffix) // A restored relay has never been a mirror.
	notice := hello{introduction: introduce(name, role, release)}
	notice.Replace = true
	var calls sync.WaitGroup
	for _, host := range dialer.Named(name).Hosts() {
		calls.Go(func() { notifyHost(ctx, host, notice, log) })
	}
	calls.Wait()
}

func notifyHost(ctx context.Context, dialer *upstream.Dialer, notice hello, log *zap.Logger) {
	warned := false
	for ; ctx.Err() == nil; notify.Pause(ctx, noticeInterval, nil) {
		conn, err := dialer.Dial(ctx, upstream.ForMirror)
		if err != nil {
			continue
		}
		_, err = conn.Query(notice.command())
		conn.Close()
		code := protocol.CodeOf(err)
		switch {
		case err == nil:
			return
		case code == protocol.CodeOf(pair.ErrReplaced):
			log.Info("the replaced relay came back, and was told to stop")
		case !code.Transient() && !warned:
			warned = true
			log.Warn("the server in mirror.of refuses the notice of the promotion", zap.Error(err),
				zap.String("hint", "If it is the replaced relay, stop it."))
		}
	}
}
