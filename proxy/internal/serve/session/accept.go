package session

import (
	"context"
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// acceptRetry is the pause after a failure to accept, as when file descriptors have run out.
const acceptRetry = 100 * time.Millisecond

// accept hands each new socket to take, which must not block, until ctx ends. When it returns the
// listener is closed, so that its address can be used again.
func accept(ctx context.Context, listener net.Listener, log *zap.Logger, take func(net.Conn)) {
	defer func() { _ = listener.Close() }()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for failing := false; ctx.Err() == nil; {
		socket, err := listener.Accept()
		if err == nil {
			failing = false
			take(socket)
			continue
		}
		if !failing && ctx.Err() == nil {
			log.Error("could not accept a connection", zap.Error(err))
		}
		failing = true
		notify.Pause(ctx, acceptRetry, nil)
	}
}
