package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// The nap between two cycles doubles from minNap to maxNap while nothing moves. New WAL ends it.
const minNap, maxNap = 200 * time.Millisecond, 10 * time.Second

// standby keeps the slots of one server. Apart from status and record, only its own goroutine uses it.
type standby struct {
	relay   Options
	primary *primary
	dialer  *upstream.Dialer
	// table is the server's [[standby]] table. It is nil for a host of upstream.conninfo, which gets only the relay's
	// own slots.
	table *config.Standby
	log   *zap.Logger

	status atomic.Pointer[admin.Standby]
	record atomic.Pointer[catalog.Standby]

	conn *upstream.Conn
	jobs *jobs
	// awaited are the slots that waited for the primary's running transactions in the last cycle.
	awaited map[protocol.SlotName]bool
}

func newStandby(
	relay Options, primary *primary, dialer *upstream.Dialer, table *config.Standby, record catalog.Standby,
) *standby {
	s := &standby{
		relay: relay, primary: primary, dialer: dialer, table: table, jobs: newJobs(dialer),
		log: relay.Log.With(zap.String("standby", dialer.Address())),
	}
	s.status.Store(&admin.Standby{Address: dialer.Address(), State: "connecting", Slots: []admin.SyncedSlot{}})
	s.record.Store(&record)
	return s
}

func (s *standby) run(ctx context.Context) {
	defer s.disconnect()
	for pause := minNap; ctx.Err() == nil; {
		grown, walGrown := s.relay.Feeds.Grown(), s.relay.WAL.View().Changed()
		status := admin.Standby{Address: s.dialer.Address(), State: "standby", Slots: []admin.SyncedSlot{}}
		soon, err := s.cycle(ctx, &status)
		if ctx.Err() != nil {
			return
		}
		pause = min(2*pause, maxNap, soon)
		if err != nil {
			status.Problem, pause = protocol.Describe(err).Message, min(pause, maxPoll)
		}
		s.publish(status)
		if err != nil || status.State == "primary" {
			grown, walGrown, pause = nil, nil, min(pause, maxNap/5)
		}
		notify.Pause(ctx, minNap, nil)
		select {
		case <-time.After(pause - minNap):
		case <-grown:
		case <-walGrown:
		case <-s.jobs.ended:
		case <-ctx.Done():
		}
	}
}

func (s *standby) disconnect() {
	s.jobs.reset()
	if s.conn != nil {
		s.conn.Close()
		s.conn = nil
	}
}

// cycle reads the slots of the standby and the primary, and starts the jobs that are due. It returns how soon it
// should run again.
func (s *standby) cycle(ctx context.Context, status *admin.Standby) (soon time.Duration, err error) {
	// The running jobs are listed before the slots are read. Otherwise a job could end in between, and its work be
	// planned again.
	busy := s.jobs.running()
	server, err := s.describe(ctx)
	if err != nil {
		s.disconnect()
		status.State = "unreachable"
		return maxNap, err
	}
	status.Sync = s.method(server)
	if !server.Standby {
		s.jobs.reset()
		status.State = "primary"
		return maxNap, s.adopt(server)
	}
	if err := s.store(s.record.Load().Slots, false); err != nil {
		return maxNap, err
	}
	sources, err := s.primary.read(ctx, minNap/2)
	if err != nil {
		status.Slots = s.status.Load().Slots
		s.log.Debug("could not read the upstream's slots", zap.Error(err))
		return maxNap, errors.New("the upstream's slots cannot be read, so its copies stand still")
	}
	p := &pass{
		standby: s, ctx: ctx, server: server, sources: sources.slots, busy: busy,
		tenures: map[protocol.SlotName]feedback.Tenure{},
	}
	maps.Copy(p.tenures, s.record.Load().Slots)
	if s.table != nil || status.Sync == "pulled" && len(s.relay.Feeds.Receiving()) > 0 {
		status.Problem = unmet(server)
	}
	status.Slots, err = p.run()
	soon = maxNap
	if len(p.awaited) > 0 {
		fresh := false
		for name := range p.awaited {
			fresh = fresh || !s.awaited[name]
		}
		soon = s.primary.nudge(fresh)
	}
	s.awaited = p.awaited
	if p.moving {
		soon = minNap
	}
	return max(soon, minNap), err
}

func (s *standby) describe(ctx context.Context) (server upstream.Server, err error) {
	if s.conn == nil {
		// This is a replication connection, because an ordinary session would delay a smart shutdown.
		if s.conn, err = s.dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForSlotSync); err != nil {
			return server, cmp.Or(errors.Unwrap(err), err) // The wrapping text would blame the upstream.
		}
	}
	if server, err = s.conn.Describe(); err != nil {
		return server, err
	}
	if ours := s.relay.Cluster.Identity().SystemID; server.SystemID != ours && ours != 0 {
		return server, errors.New("it is another database system than the upstream")
	}
	return server, nil
}

// pulls reports whether the relay creates copies on the server, which must be connected. A host that is itself a relay
// cannot be promoted.
func (s *standby) pulls() bool { return s.table != nil || s.relay.Config.CopySlots && !s.conn.Relay() }

// method names, for the status, what copies logical slots to the standby: its own worker, the relay, or nothing.
func (s *standby) method(server upstream.Server) string {
	switch {
	case server.Native:
		return "native"
	case s.table != nil, s.pulls() && server.Major >= 16:
		return "pulled"
	}
	return "none"
}

// unmet names the first thing that a standby lacks to keep logical slots.
func unmet(server upstream.Server) string {
	switch {
	case server.Major < 16:
		return fmt.Sprintf("PostgreSQL %d cannot create a logical slot on a standby; "+
			"that takes 16, or a tool such as Patroni or pg_failover_slots", server.Major)
	case !server.Logical:
		return "the standby needs wal_level = logical"
	case !server.Feedback:
		return "the standby needs hot_standby_feedback = on, or VACUUM can invalidate its slots"
	case server.OwnSlot == "":
		return "the standby needs a physical slot in primary_slot_name, " +
			"or VACUUM can invalidate its slots while it is disconnected"
	}
	return ""
}

// adopt records the slots that a server has while it is the primary. Once it is a standby again they are stale, and
// the relay must advance them. It also drops the copies of feeds' slots that have outlived their feeds.
func (s *standby) adopt(server upstream.Server) (err error) {
	tenures := map[protocol.SlotName]feedback.Tenure{}
	for name, slot := range server.Slots {
		own := s.relay.Dialer.Owns(name)
		switch {
		case !own && s.table != nil && s.selects(slot, server):
			tenures[name] = feedback.Adopted
		case own && slot.Database != "" && s.record.Load().Slots[name] == feedback.Created && !s.relay.uses(name):
			tenures[name] = feedback.Created // So that a failure is made up for.
			err = errors.Join(err, s.dropStray(name))
		}
	}
	return errors.Join(err, s.store(tenures, true))
}

// dropStray drops a copy on a server that was promoted before it had lost that.
func (s *standby) dropStray(name protocol.SlotName) error {
	if err := s.conn.DropSlot(name); err != nil {
		return err
	}
	s.log.Info("dropped the copy of an ended feed's slot on the promoted server", zap.String("slot", string(name)))
	return nil
}

// selects reports whether a slot of the primary should be on that server.
func (s *standby) selects(slot feedback.ServerSlot, server upstream.Server) bool {
	switch {
	case slot.Name == "" || slot.Temporary || slot.Name.TableSync() || slot.Name == server.OwnSlot:
		return false
	case slot.Name.Reserved(server.Major): // The standby makes its own after a promotion.
		return false
	case s.relay.Dialer.Owns(slot.Name):
		return slot.Database != "" || slot.Name == s.relay.Dialer.Name()
	}
	return server.Native && slot.Failover || s.table != nil && s.table.Selects(slot.Name)
}

func (s *standby) store(tenures map[protocol.SlotName]feedback.Tenure, primary bool) error {
	if before := s.record.Load(); maps.Equal(tenures, before.Slots) && primary == before.Primary {
		return nil
	}
	record := catalog.Standby{Address: s.dialer.Address(), Primary: primary, Slots: maps.Clone(tenures)}
	if err := s.relay.Catalog.PutStandby(record); err != nil {
		return err
	}
	s.record.Store(&record)
	return nil
}

// publish makes a cycle's result the standby's status, and logs what has changed.
func (s *standby) publish(status admin.Standby) {
	before := s.status.Swap(&status)
	if status.State != before.State || status.Problem != before.Problem {
		level := zap.InfoLevel
		if status.Problem != "" && s.table != nil {
			level = zap.WarnLevel
		}
		s.log.Log(level, "a failover candidate has changed",
			zap.String("state", status.State), zap.String("problem", status.Problem))
	}
	for _, slot := range status.Slots {
		if slices.ContainsFunc(before.Slots, func(old admin.SyncedSlot) bool {
			return old.Name == slot.Name && old.State == slot.State && old.Note == slot.Note
		}) {
			continue
		}
		level := zap.InfoLevel
		if slot.State == string(feedback.SyncBlocked) && status.Sync != "none" {
			level = zap.WarnLevel
		}
		s.log.Log(level, "a slot's copy has changed",
			zap.String("slot", string(slot.Name)), zap.String("state", slot.State), zap.String("note", slot.Note))
	}
}
