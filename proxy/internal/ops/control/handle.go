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
	// maxRequestSize has room for as many transactions as can be skipped.
	maxRequestSize = 4 << 20
	maxReasonLen   = 1000
	maxUserLen     = 256
	// flushDelay is the longest that a streamed line waits for others.
	flushDelay = 20 * time.Millisecond
)

// command is a request that has been read.
type command[Args any] struct {
	name  protocol.SlotName
	args  Args
	actor audit.Actor
}

type connKey struct{}

func read[Args any](w http.ResponseWriter, r *http.Request) (c command[Args], err error) {
	var request adminsock.Request[Args]
	body := http.MaxBytesReader(w, r.Body, maxRequestSize)
	decoder := json.NewDecoder(body)
	// A newer command's option must not go unheeded.
	decoder.DisallowUnknownFields()
	if err = decoder.Decode(&request); err == nil {
		_, err = io.Copy(io.Discard, body) // Only then does the server notice when the client leaves.
	}
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return c, protocol.Errorf(protocol.ConfigurationLimitExceeded, "the command is larger than %d MB", maxRequestSize>>20)
	}
	if err != nil {
		return c, protocol.Errorf(protocol.ProtocolViolation, "the relay does not understand the command: %v", err).WithHint("Is it another release?")
	}
	if len(request.Reason) > maxReasonLen || len(request.SudoUser) > maxUserLen {
		return c, protocol.Errorf(protocol.InvalidParameterValue, "a reason has at most %d bytes, and SUDO_USER %d", maxReasonLen, maxUserLen)
	}
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	who, err := adminsock.Peer(conn)
	if request.SudoUser != "" {
		who += " by sudo from " + request.SudoUser
	}
	return command[Args]{name: request.Name, args: request.Args, actor: audit.Actor{Who: who, Reason: request.Reason}}, err
}

func handle[Args, Result any](mux *http.ServeMux, path string, run func(context.Context, command[Args]) (Result, error)) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		var result Result
		c, err := read[Args](w, r)
		if err == nil {
			result, err = run(r.Context(), c)
		}
		// A client that has gone needs no answer.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(socketTimeout))
		if err != nil {
			refuse(w, err)
			return
		}
		_ = json.NewEncoder(w).Encode(result)
	})
}

// refuse answers with an error. A client that has gone needs none.
func refuse(w http.ResponseWriter, err error) {
	w.WriteHeader(http.StatusConflict)
	_ = json.NewEncoder(w).Encode(describe(err))
}

// describe words the end of the relay for a command that was still running. Its client's end needs no words.
func describe(err error) *protocol.Error {
	if errors.Is(err, context.Canceled) {
		return protocol.Errorf(protocol.AdminShutdown, "the relay is shutting down")
	}
	return protocol.Describe(err)
}

// handleStream is handle for an answer of any length. Its reader may take any time, as behind a pager.
func handleStream[Args, Item any](mux *http.ServeMux, path string, run func(context.Context, command[Args], func(Item) error) error) {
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

// handleFile is handleStream for an answer of bytes.
func handleFile[Args any](mux *http.ServeMux, path string, open func(context.Context, command[Args]) (io.WriterTo, error)) {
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
			text, _ := json.Marshal(describe(err)) // It has only strings.
			w.Header().Set(adminsock.ErrorTrailer, string(text))
		}
	})
}

// bindWrites keeps a reader that is stuck from outlasting ctx by long.
func bindWrites(ctx context.Context, controller *http.ResponseController) (unbind func()) {
	unstuck := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(unstuck)
		_ = controller.SetWriteDeadline(time.Now().Add(time.Second))
	})
	return func() {
		if !stop() {
			<-unstuck
		}
	}
}

// handleProgress is handle for a command that tells its progress.
func handleProgress[Args, Progress, Result any](mux *http.ServeMux, path string, run func(context.Context, command[Args], func(Progress)) (Result, error)) {
	type step = adminsock.Step[Progress, Result]
	handleStream(mux, path, func(ctx context.Context, c command[Args], send func(step) error) error {
		// A client that does not read, as when it is suspended, must not hold the command up.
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
		if sending.Wait(); err != nil {
			return err
		}
		return send(step{Result: &result})
	})
}

// lineWriter gathers lines that come fast, and keeps none waiting for long.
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

// flush leaves the writer idle until its next Write.
func (l *lineWriter) flush() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.timer != nil {
		l.timer.Stop()
		l.timer = nil
		_, _ = l.buffer.Flush(), l.controller.Flush() // The next Write fails too.
	}
}
