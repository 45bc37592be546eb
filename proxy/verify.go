package proxy

import (
	"context"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
	"github.com/walrelay/walrelay/proxy/internal/jobs/repair"
)

// Verify reads the whole spool of a data directory. It asks the relay to do so if one is running, and otherwise opens
// the spool read-only.
func Verify(ctx context.Context, dataDir string, progress func(admin.VerifyProgress)) (admin.Verification, error) {
	result, err := adminclient.New(dataDir).Verify(ctx, progress)
	if protocol.CodeOf(err) == protocol.ConnectionFailure {
		return repair.VerifyStopped(ctx, dataDir, progress)
	}
	return result, err
}
