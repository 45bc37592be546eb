package control

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// audit emits the audit log's entries, oldest first. The command's slot and time, if set, filter them.
func (s *Server) audit(ctx context.Context, c command[time.Time], emit func(admin.AuditEntry) error) error {
	for serial := uint64(0); ctx.Err() == nil; {
		entries, err := s.Spool.Catalog().AuditAfter(serial)
		if len(entries) == 0 || err != nil {
			return err
		}
		for _, entry := range entries {
			serial = entry.Serial
			if c.name != "" && entry.Slot != c.name || entry.Time.Before(c.args) {
				continue
			}
			if err := emit(admin.AuditEntry(entry)); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}
