package physical

import (
	"cmp"
	"context"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// defaultTimeout stands in when the upstream has no wal_sender_timeout.
const defaultTimeout = time.Minute

// maxStatusInterval is PostgreSQL's default wal_receiver_status_interval.
const maxStatusInterval = 10 * time.Second

// storedSettings are what replication clients ask for, or the relay itself needs.
var storedSettings = []string{
	"data_directory_mode", "server_version", "server_version_num",
	"wal_block_size", "wal_level", "wal_segment_size", "wal_sender_timeout", upstream.OwnSlotSetting,
}

// Setting returns one of the upstream's settings that the relay keeps, as last read.
func (r *Receiver) Setting(name string) (value string, stored bool) {
	value, stored = r.record.Load().Settings[name]
	return value, stored
}

// SenderTimeout returns the upstream's wal_sender_timeout, which may be zero.
func (r *Receiver) SenderTimeout() time.Duration {
	value, _ := r.Setting("wal_sender_timeout")
	timeout, _ := units.ParseMilliseconds(value)
	return timeout
}

// timeout returns how long the upstream may stay silent.
func (r *Receiver) timeout() time.Duration {
	return cmp.Or(r.Config.Timeout, r.SenderTimeout(), defaultTimeout)
}

// PingInterval returns how often a stream from the upstream must ask for a reply, so that
// neither side of an idle link reaches its timeout.
func (r *Receiver) PingInterval() time.Duration {
	return min(r.timeout()/4, cmp.Or(r.SenderTimeout(), defaultTimeout)/4, maxStatusInterval)
}

// ackMode returns the mode in force. Logical failover slots wait for the slots in
// synchronized_standby_slots so that no subscriber gets ahead of a standby, and an
// acknowledgement from the spool would defeat that.
func (r *Receiver) ackMode() feedback.AckMode {
	if list, _ := r.Setting(upstream.SynchronizedSlotsSetting); list != "" && upstream.Lists(list, string(r.Dialer.Name())) {
		return feedback.AckDownstream
	}
	return r.Config.Ack
}

func (r *Receiver) readSettings(conn *upstream.Conn) (err error) {
	names := storedSettings
	if conn.HasSynchronizedSlots() {
		names = append([]string{upstream.SynchronizedSlotsSetting}, names...)
	}
	settings := map[string]string{}
	for _, name := range names {
		if settings[name], err = conn.Show(name); err != nil {
			return err
		}
	}
	if maps.Equal(settings, r.record.Load().Settings) {
		return nil
	}
	before := r.ackMode()
	if err := r.store(func(u *spool.Upstream) { u.Settings = settings }); err != nil {
		return err
	}
	if mode := r.ackMode(); mode != before {
		r.Log.Info("acknowledgement mode follows the upstream's synchronized_standby_slots", zap.String("ack", string(mode)))
	}
	return nil
}

// store durably changes the record of the upstream.
func (r *Receiver) store(change func(*spool.Upstream)) error {
	r.storeMu.Lock()
	defer r.storeMu.Unlock()
	record := *r.record.Load()
	change(&record)
	if err := r.Spool.Catalog().PutUpstream(record); err != nil {
		return err
	}
	r.record.Store(&record)
	return nil
}

// storeShortfall records why the spool's end is not the end of the WAL, since after a restart the
// upstream may not be there to say so again. It writes only if the record would otherwise mislead.
func (r *Receiver) storeShortfall() {
	status, record := r.Status(), r.record.Load()
	end := record.End
	if view := r.wal.View(); r.Config.Physical && view.Started() {
		end = feedback.EndToRecord(record.End, status.UpstreamEnd, view.End())
	}
	sameDeadEnd := status.DeadEnd == record.DeadEnd || status.DeadEnd != nil && record.DeadEnd != nil && status.DeadEnd.Message == record.DeadEnd.Message
	if sameDeadEnd && end == record.End {
		return
	}
	if err := r.store(func(u *spool.Upstream) { u.DeadEnd, u.End = status.DeadEnd, end }); err != nil {
		r.Log.Error("could not store whether the spool lacks WAL", zap.Error(err))
	}
}

// watchSettings rereads the settings while a stream runs, on a connection of its
// own: a reload can change synchronized_standby_slots, and the stream is not told.
func (r *Receiver) watchSettings(ctx context.Context) {
	for notify.Pause(ctx, cmp.Or(r.Config.Timeout, defaultTimeout)/2, nil) {
		conn, err := r.Dialer.Dial(ctx, upstream.ForControl)
		if err == nil {
			err = r.readSettings(conn)
			conn.Close()
		}
		if err != nil {
			r.Log.Debug("could not reread the upstream's settings", zap.Error(err))
		}
	}
}
