package control

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
)

const (
	// maxRequestSize has room for a request that names as many transactions as can be skipped.
	maxRequestSize = 4 << 20
	maxReasonLen   = 1000
	maxUserLen     = 256
	// flushDelay is the longest that a line of a streamed answer stays in the buffer.
	flushDelay = 20 * time.Millisecond
)

// command is a decoded request, with the operator who sent it.
type command[Args any] struct {
	name  protocol.SlotName
	args  Args
	actor audit.Actor
}

// connKey is the key under which a request's context has its connection.
type connKey struct{}

// read decodes and checks a request, and asks the kernel who sent it.
func read[Args any](w http.ResponseWriter, r *http.Request) (c command[Args], err error) {
	var request adminsock.Request[Args]
	body := http.MaxBytesReader(w, r.Body, maxRequestSize)
	decoder := json.NewDecoder(body)
	// An option from a newer release's command line must be refused, and not silently ignored.
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&request)
	if err == nil {
		// net/http notices that the client has left only once the body is read to its end.
		_, err = io.Copy(io.Discard, body)
	}
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return c, protocol.Errorf(protocol.ConfigurationLimitExceeded, "the command is larger than %d MB", maxRequestSize>>20)
	}
	if err != nil {
		return c, protocol.Errorf(protocol.ProtocolViolation, "the relay does not understand the command: %v", err).
			WithHint("Is it another release?")
	}
	if len(request.Reason) > maxReasonLen || len(request.SudoUser) > maxUserLen {
		return c, protocol.Errorf(protocol.InvalidParameterValue,
			"a reason has at most %d bytes, and SUDO_USER %d", maxReasonLen, maxUserLen)
	}
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	who, err := adminsock.Peer(conn)
	if request.SudoUser != "" {
		who += " by sudo from " + request.SudoUser
	}
	actor := audit.Actor{Who: who, Reason: request.Reason}
	return command[Args]{name: request.Name, args: request.Args, actor: actor}, err
}

// handle registers a command that answers with one result.
func handle[Args, Result any](
	mux *http.ServeMux, path string, run func(context.Context, command[Args]) (Result, error),
) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		var result Result
		c, err := read[Args](w, r)
		if err == nil {
			result, err = run(r.Context(), c)
		}
		// Errors in writing are ignored: a client that has gone needs no answer.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(socketTimeout))
		if err != nil {
			refuse(w, err)
			return
		}
		_ = json.NewEncoder(w).Encode(result)
	})
}

// refuse answers with an error. It ignores a failure to write, which means that the client has gone.
func refuse(w http.ResponseWriter, err error) {
	w.WriteHeader(http.StatusConflict)
	_ = json.NewEncoder(w).Encode(describe(err))
}

// describe turns a command's error into its answer. A cancellation is reported as the relay's shutdown: its only other
// cause is that the client has gone, and then nobody reads the answer.
func describe(err error) *protocol.Error {
	if errors.Is(err, context.Canceled) {
		return protocol.Errorf(protocol.AdminShutdown, "the relay is shutting down")
	}
	return protocol.Describe(err)
}

// handleStream registers a command that answers with any number of items. There is no write timeout, since the client's
// output may go to a pager.
func handleStream[Args, Item any](
	mux *http.ServeMux, path string, run func(context.Context, command[Args], func(Item) error) error,
) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		out := &lineWriter{controller: http.NewResponseController(w), buffer: bufio.NewWriterSize(w, 64<<10)}
		encoder := json.NewEncoder(out)
		defer bindWrites(r.Context(), out.controller)()
		c, err := read[Args](w, r)
		if err == nil {
			err = run(r.Context(), c, func(item Item) error { return encoder.Encode(adminsock.Line[Item]{Item: &item}) })
		}
		var last adminsock.Line[Item]
		if err != nil {
			last.Error = describe(err)
		}
		_ = encoder.Encode(last)
		out.flush()
	})
}

// handleFile registers a command that answers with a file's bytes. A failure after the answer has begun goes into its
// trailer.
func handleFile[Args any](
	mux *http.ServeMux, path string, open func(context.Context, command[Args]) (io.WriterTo, error),
) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		defer bindWrites(r.Context(), http.NewResponseController(w))()
		var file io.WriterTo
		c, err := read[Args](w, r)
		if err == nil {
			file, err = open(r.Context(), c)
		}
		if err != nil {
			refuse(w, err)
			return
		}
		w.Header().Set("Trailer", adminsock.ErrorTrailer)
		if _, err := file.WriteTo(w); err != nil {
			text, _ := json.Marshal(describe(err)) // An error has only strings, so this cannot fail.
			w.Header().Set(adminsock.ErrorTrailer, string(text))
		}
	})
}

// bindWrites makes writes to the client fail a second after ctx ends, so that a client that does not read cannot block
// a shutdown. The handler must call unbind before it returns.
func bindWrites(ctx context.Context, controller *http.ResponseController) (unbind func()) {
	unstuck := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(unstuck)
		_ = controller.SetWriteDeadline(time.Now().Add(time.Second))
	})
	return func() {
		stopped := stop()
		if !stopped {
			<-unstuck
		}
	}
}

// handleProgress registers a command that reports its progress before its result.
func handleProgress[Args, Progress, Result any](
	mux *http.ServeMux, path string, run func(context.Context, command[Args], func(Progress)) (Result, error),
) {
	type step = adminsock.Step[Progress, Result]
	handleStream(mux, path, func(ctx context.Context, c command[Args], send func(step) error) error {
		// A client that does not read, as when it is suspended, must not stall the command. It misses reports instead.
		latest := make(chan Progress, 16)
		var sending sync.WaitGroup
		sending.Go(func() {
			for p := range latest {
				_ = send(step{Progress: p}) // A client that has gone ends ctx.
			}
		})
		result, err := run(ctx, c, func(p Progress) {
			select {
			case latest <- p:
			default:
			}
		})
		close(latest)
		sending.Wait()
		if err != nil {
			return err
		}
		return send(step{Result: &result})
	})
}

// lineWriter buffers a streamed answer. Lines that come fast are sent in batches, and none waits for longer than
// flushDelay.
type lineWriter struct {
	controller *http.ResponseController

	mu     sync.Mutex
	buffer *bufio.Writer
	// timer is set while a flush is due.
	timer *time.Timer
}

func (l *lineWriter) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.timer == nil {
		l.timer = time.AfterFunc(flushDelay, l.flush)
	}
	return l.buffer.Write(line)
}

// flush sends the buffered lines and stops the timer. Nothing then touches the response until the next Write.
func (l *lineWriter) flush() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.timer != nil {
		l.timer.Stop()
		l.timer = nil
		_, _ = l.buffer.Flush(), l.controller.Flush() // After a failure, the next Write fails too.
	}
}
