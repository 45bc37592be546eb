package session

import (
	"context"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// maxRefusing is how many clients are heard out at once. Others get their error before they have spoken.
const maxRefusing = 256

// Refuse answers each client's start-up with an error until ctx ends. Then it closes the listener.
func Refuse(ctx context.Context, listener net.Listener, encryption func() *certs.Server, refusal *protocol.Error) {
	var clients sync.WaitGroup
	defer clients.Wait()
	defer func() { _ = listener.Close() }() // Before this returns, since the address may be used again.
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for room := semaphore.NewWeighted(maxRefusing); ctx.Err() == nil; {
		socket, err := listener.Accept()
		if err != nil {
			time.Sleep(acceptRetry / 10)
			continue
		}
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
	}
}
