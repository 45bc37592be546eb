package control

import (
	"cmp"
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

var applyCauses = map[feedback.ApplyState]string{
	feedback.ApplyParallel:     "its backlog is going to them",
	feedback.ApplyIdle:         "it has no consumer",
	feedback.ApplyCaughtUp:     "it has no backlog for them",
	feedback.ApplyNotRequested: "its consumer does not ask for streaming = parallel",
	feedback.ApplyMeasuring:    "it is serial for a moment, to compare the speed",
	feedback.ApplyNotFaster:    "it is serial for now, since that was faster, or its transactions change the same rows",
	feedback.ApplySetback:      "it is serial for now, since its stream ended while workers were applying",
	feedback.ApplyTableCopy:    "it is serial for now, since a table copy may have ended in this part of its backlog",
	feedback.ApplySingle:       "it is serial for a transaction that is very large, has a skip, or is prepared",
}

// setParallel sets with how many workers a slot's subscriber may apply a backlog.
func (s *Server) setParallel(ctx context.Context, c command[string]) (admin.Outcome, error) {
	q, err := s.Slots.Queue(c.name)
	if err != nil {
		return admin.Outcome{}, err
	}
	own, whose := 0, ", its default"
	if c.args != admin.Default {
		whose = ""
		own, err = config.ParseParallel(c.args)
	}
	if err != nil {
		return admin.Outcome{}, protocol.Errorf(protocol.InvalidParameterValue, "%v", err)
	}
	if major := s.Cluster.MajorVersion(); own > 1 && major != 0 && major < 16 {
		return admin.Outcome{}, protocol.Errorf(protocol.FeatureNotSupported,
			"parallel apply needs PostgreSQL 16 or later on the primary, which has %d", major).
			WithDetail("A subscriber starts no parallel workers for an older publisher.")
	}
	outcome, err := s.steer(ctx, q, c.actor, func(st steering) error {
		st.Parallel, st.Delivery.Setback = own, st.Delivery.Setback.Forgiven()
		st.did(audit.Set, "set parallel to %d%s; it was %d", cmp.Or(own, q.RuleWorkers()), whose, q.Workers())
		return nil
	})
	if p := outcome.Parallel; p != nil && p.State == string(feedback.ApplyNotRequested) {
		outcome.Warnings = append(outcome.Warnings, p.Cause+"; set that with ALTER SUBSCRIPTION")
	}
	return outcome, err
}

// parallelStatus describes a logical slot's parallel apply. It returns nil for a slot that is serial.
func parallelStatus(info slots.Info) *admin.Parallel {
	workers := info.Queue.Workers()
	if workers <= 1 {
		return nil
	}
	state, transactions := info.Queue.Apply.Status()
	state = cmp.Or(state, feedback.ApplyIdle)
	return &admin.Parallel{
		Workers: workers, State: string(state), Cause: applyCauses[state], Transactions: transactions,
		GroupsFromLSN: info.CopyFree.Since,
	}
}
