package resync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// outagePatience is how long a resync goes on after a failure without writing a row. retryPause lies between tries.
	outagePatience, retryPause = 5 * time.Minute, time.Second
	// began is how the audit log's entry for the beginning of a resync begins.
	began = "began a resync"
)

// resync is a job that writes. It has what outlasts an attempt.
type resync struct {
	*job
	request admin.ResyncRequest
	actor   audit.Actor
	result  admin.Resync
	written results
	// reached says that an attempt has had both servers, and begun that the audit log has the resync.
	reached, begun bool
	// failed is when the first attempt failed since rows were last committed, or zero.
	failed time.Time
	// rewritten are the tables that an attempt has come to too late.
	rewritten []protocol.QualifiedName
}

// Resync makes a slot's subscriber equal to the primary. It outlasts an outage of either.
func (r *Runner) Resync(
	ctx context.Context, actor audit.Actor, name protocol.SlotName, request admin.ResyncRequest, progress Progress,
) (admin.Resync, error) {
	release, err := r.claim(name)
	if err != nil {
		return admin.Resync{}, err
	}
	defer release()
	s := &resync{request: request, actor: actor, written: results{}}
	for {
		s.job, s.result = &job{Runner: r, slot: name, progress: progress}, admin.Resync{Slot: name, DryRun: request.DryRun}
		err = s.attempt(ctx)
		s.close()
		s.failed = cmp.Or(s.failed, time.Now())
		if err == nil || !s.reached || !passing(err) || time.Since(s.failed) > outagePatience {
			break
		}
		s.report("trying again: %v", err)
		if !notify.Pause(ctx, retryPause, nil) {
			err = context.Cause(ctx)
			break
		}
	}
	s.result.Tables = s.written.sorted()
	switch {
	case err != nil && s.begun:
		err = errors.Join(err, r.note(s.entry("stopped the resync after it had %s: %v", s.summary(), err)))
	case err == nil && !request.DryRun:
		r.noteFailure(name, nil)
	}
	return s.result, err
}

// passing reports whether a failure may end by itself.
func passing(err error) bool {
	code := protocol.CodeOf(err)
	return code == protocol.LockNotAvailable || len(code) == 5 && code.Transient() && code[:2] != "28" &&
		code != protocol.ConfigurationLimitExceeded && code != protocol.DiskFull
}

func (s *resync) attempt(ctx context.Context) error {
	if err := s.open(ctx, s.request.CompareRequest); err != nil {
		return err
	}
	s.result.Subscription = s.sub.Name
	info := s.Slots.Describe(s.slot)
	cause := breakOf(info)
	if cause == "" && !s.sub.Enabled {
		cause = "its subscription is disabled"
	}
	if cause == "" && (info.Unproven() || info.AwaitsFeed()) {
		cause = "it has not gone on since a recovery"
	}
	if cause == "" && info.Queue != nil && info.Queue.State().Hold.Gap.Set() {
		cause = "it is held at a gap"
	}
	way, err := s.choose(info, cause)
	if err != nil {
		return err
	}
	if way == feedback.MendLive {
		err := s.mendLive(ctx)
		if _, broken := errors.AsType[brokenError](err); broken {
			return protocol.Errorf(protocol.CannotConnectNow, "%v", err) // The next attempt takes the other way.
		}
		return err
	}
	s.result.Revived = cause
	if cause == "" {
		s.result.Revived = "it is behind on purpose"
	}
	return s.revive(ctx, info)
}

// choose returns the way of the resync, or its refusal. cause says why the stream cannot go on, if it cannot.
func (s *resync) choose(info slots.Info, cause string) (feedback.ResyncWay, error) {
	facts := feedback.ResyncFacts{
		Broken: cause != "", Policy: s.Slots.Rules().For(s.slot).Policy, SomeTables: len(s.named) > 0,
		PassDelay: s.request.PassDelay, UndoSkips: s.request.UndoSkips,
	}
	switch {
	case info.Phase != feedback.SlotAbsent && info.Logical == nil:
		return "", protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is physical", s.slot)
	case slices.Contains([]feedback.SlotPhase{
		feedback.SlotReleasing, feedback.SlotReleased, feedback.SlotForwarded, feedback.SlotDropping,
	}, info.Phase):
		return "", protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is %s", s.slot, info.Phase)
	case info.Queue != nil:
		facts.Gate, facts.Skips = info.Queue.State(), info.Queue.SkipsFrom(0) > 0
	}
	// One that was begun has been allowed all that it needs.
	facts.PassDelay, facts.UndoSkips = facts.PassDelay || info.Resyncing, facts.UndoSkips || info.Resyncing
	refusal := func(text string) *protocol.Error {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"a resync of replication slot %q would %s", s.slot, text)
	}
	switch way := facts.Way(); way {
	case feedback.RefuseSkips:
		return way, refusal("undo what was skipped on purpose").
			WithHint("walrelay audit %s shows the skips. To undo them, add --undo-skips.", s.slot)
	case feedback.RefuseDelay:
		return way, refusal("pass its delay, pause, stop point or hold").
			WithHint("To bring the subscriber to the primary's present all the same, add --pass-delay. The delay stays set.")
	case feedback.RefuseOneTable:
		return way, refusal("leave the other tables behind").
			WithDetail("The stream cannot bring them to the primary's present.").
			WithHint("Run it without --table. It writes only what differs.")
	default:
		return way, nil
	}
}

// stillAllowed returns the refusal for a skip or a restraint that an operator has added since the attempt began.
func (s *resync) stillAllowed() error {
	_, err := s.choose(s.Slots.Describe(s.slot), "")
	return err
}

func (s *resync) entry(format string, args ...any) catalog.AuditEntry {
	return s.actor.Entry(s.slot, audit.Resync, format, args...)
}

func (r *Runner) note(entry catalog.AuditEntry) error { return slots.NewRevivals(r.Slots).Note(entry) }

// beginning returns the audit log's first entry.
func (s *resync) beginning() catalog.AuditEntry {
	text := fmt.Sprintf("%s of the subscription %q", began, s.sub.Name)
	if len(s.named) > 0 {
		text += fmt.Sprint(" for ", s.named)
	}
	if s.result.Revived != "" {
		text += " on a new slot, since " + s.result.Revived
	}
	if s.request.UndoSkips {
		text += "; it may undo skips"
	}
	if s.request.PassDelay {
		text += "; it may pass the delay"
	}
	return s.entry("%s", text)
}

// summary says what has been written.
func (s *resync) summary() string {
	var (
		sum      admin.TableDiff
		problems []string
	)
	for _, t := range s.written.sorted() {
		sum.Missing, sum.Extra, sum.Differing = sum.Missing+t.Missing, sum.Extra+t.Extra, sum.Differing+t.Differing
		if t.Problem != "" && len(problems) < 10 {
			problems = append(problems, t.Table.String())
		}
	}
	text := fmt.Sprintf("inserted %d, deleted %d and updated %d rows", sum.Missing, sum.Extra, sum.Differing)
	if len(problems) > 0 {
		text += ", and left out " + strings.Join(problems, ", ")
	}
	return text
}

// record takes in what was found in a table, and the rows that were committed.
func (s *resync) record(found admin.TableDiff, committed tablediff.Counts) {
	before := s.written[found.Table]
	found.Missing, found.Extra, found.Differing = before.Missing, before.Extra, before.Differing
	if before.Samples != nil {
		found.Key, found.Samples = before.Key, before.Samples
	}
	count(&found, committed)
	s.written[found.Table] = found
	if len(committed) > 0 {
		s.failed = time.Time{}
	}
}

// becomeWriter has the subscriber's session write as an apply worker does: without foreign keys or ordinary triggers,
// and with an origin, so that a subscription with origin = none does not carry the rows back. Only one session can have
// that origin, so that of an earlier attempt has ended then.
func (s *resync) becomeWriter(ctx context.Context) error {
	err := s.Subscriber.Exec(ctx, `SET session_replication_role = replica;
		SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off';
		SELECT pg_replication_origin_create('%[1]s') WHERE pg_replication_origin_oid('%[1]s') IS NULL`, s.origin())
	if err == nil {
		err = s.Subscriber.Exec(ctx, "SELECT pg_replication_origin_session_setup('%s')", s.origin())
	}
	return hintSuperuser(err)
}

// hintSuperuser adds the remedy to an error by which the subscriber refuses its role.
func hintSuperuser(err error) error {
	if protocol.CodeOf(err) == protocol.InsufficientPrivilege {
		return protocol.Describe(err).WithHint("A resync needs a superuser on the subscriber.")
	}
	return err
}

func (s *resync) origin() string { return fmt.Sprint("walrelay_resync_", s.sub.OID) }

// dropOrigin undoes becomeWriter, if the session is still there. Otherwise the next resync takes the origin over.
func (s *resync) dropOrigin(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stampPatience)
	defer cancel()
	if s.Subscriber.Rollback(ctx) == nil {
		_ = s.Subscriber.Exec(ctx, "SELECT pg_replication_origin_session_reset(), pg_replication_origin_drop('%s')",
			s.origin())
	}
}

// advanceSequences brings those of the chosen tables forward, outside any snapshot.
func (s *resync) advanceSequences(ctx context.Context) error {
	if err := s.Rollback(ctx); err != nil {
		return err
	}
	tables, err := s.Tables(ctx, s.sub, s.named, s.result.Revived != "")
	if err == nil {
		s.result.Sequences, err = s.Sequences(ctx, tables, s.request.DryRun)
	}
	return err
}
