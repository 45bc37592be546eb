package session

import (
	"context"
	"net"
	"sync"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// maxRefusing is how many clients at a time Refuse reads a start-up packet from. Any others get the error at once.
const maxRefusing = feedback.SpareSockets

// Refuse answers each client's start-up with an error until ctx ends. Then it closes the listener.
func Refuse(
	ctx context.Context, listener net.Listener, encryption func() *certs.Server, refusal *protocol.Error, log *zap.Logger,
) {
	var clients sync.WaitGroup
	defer clients.Wait()
	room := semaphore.NewWeighted(maxRefusing)
	accept(ctx, listener, log, func(socket net.Conn) {
		patient := room.TryAcquire(1)
		clients.Go(func() {
			conn := wire.New(socket, readBufferSize, maxLoginMessage)
			defer conn.Close()
			if patient {
				defer room.Release(1)
				ctx, cancel := context.WithTimeout(ctx, firstContactWait)
				defer cancel()
				defer conn.BindReads(ctx, 0)()
				_, _ = readStartup(ctx, conn, encryption())
			}
			conn.LimitWrites(farewellTime)
			_ = conn.Write(refusal.Append(nil))
		})
	})
}
