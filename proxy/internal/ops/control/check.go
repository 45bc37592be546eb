package control

import (
	"context"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/ops/check"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

func (s *Server) check(ctx context.Context, _ command[adminsock.None]) (admin.Report, error) {
	status, err := s.Status()
	if err != nil {
		return admin.Report{}, err
	}
	settings, _ := s.Settings()
	return runCheck(ctx, check.Subject{Config: settings, Dialer: s.Dialer, Status: &status})
}

// check tests the mirror's connection to the first relay, and the upstream that it would use after a promotion.
func (s *MirrorServer) check(ctx context.Context, _ command[adminsock.None]) (admin.Report, error) {
	status, err := s.Status()
	if err != nil {
		return admin.Report{}, err
	}
	settings, _ := s.Settings()
	subject := check.Subject{Config: settings, First: s.First, Status: &status}
	subject.Dialer, subject.Invalid = upstream.NewDialer(subject.Config.Upstream.Conninfo, s.Name)
	return runCheck(ctx, subject)
}

func runCheck(ctx context.Context, subject check.Subject) (admin.Report, error) {
	report := check.Run(ctx, subject)
	report.ByRelay = true
	return report, ctx.Err()
}
