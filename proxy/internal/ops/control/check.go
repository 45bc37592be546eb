package control

import (
	"context"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/ops/check"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

func (s *Server) check(ctx context.Context, _ command[adminsock.None]) (admin.Report, error) {
	return s.inspect(ctx, s)
}

func (s *Server) subject(status *admin.Status) check.Subject {
	settings, _ := s.Settings()
	return check.Subject{Config: settings, Dialer: s.Dialer, Status: status}
}

func (s *MirrorServer) check(ctx context.Context, _ command[adminsock.None]) (admin.Report, error) {
	return s.inspect(ctx, s)
}

// subject has the mirror's connection to the first relay, and the upstream that it would use after a promotion.
func (s *MirrorServer) subject(status *admin.Status) check.Subject {
	settings, _ := s.Settings()
	subject := check.Subject{Config: settings, First: s.First, Status: status}
	subject.Dialer, subject.Invalid = upstream.NewDialer(settings.Upstream.Conninfo, settings.Name)
	return subject
}
