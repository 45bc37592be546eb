// Package control answers the operator's commands on the admin socket.
package control

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/retention"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool"
)

const (
	maxRequestSize = 4 << 10
	socketTimeout  = 10 * time.Second
)

// Server has what the commands look at and act on.
type Server struct {
	Name     protocol.SlotName
	Version  string
	Listen   net.Addr
	WAL      *spool.WAL
	Receiver *receiver.Receiver
	Keeper   *retention.Keeper
	Slots    *slots.Registry
	Log      *zap.Logger
}

// Serve answers until ctx ends, and then waits for the commands that are running.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	mux := http.NewServeMux()
	handle(mux, adminsock.StatusPath, func(context.Context, protocol.SlotName) (admin.Status, error) { return s.status(), nil })
	handle(mux, adminsock.CreateSlotPath, s.createSlot)
	handle(mux, adminsock.DropSlotPath, s.dropSlot)
	handle(mux, adminsock.ReleaseSlotPath, s.releaseSlot)
	handle(mux, adminsock.DropFeedPath, s.dropFeed)
	server := &http.Server{
		Handler: mux, ReadTimeout: socketTimeout, MaxHeaderBytes: maxRequestSize, ErrorLog: zap.NewStdLog(s.Log),
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		err := server.Shutdown(context.WithoutCancel(ctx))
		if served := <-failed; !errors.Is(served, http.ErrServerClosed) {
			return served
		}
		return err
	}
}

func handle[T admin.Status | admin.Slot | admin.Feed](mux *http.ServeMux, path string, run func(context.Context, protocol.SlotName) (T, error)) {
	mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		var result T
		name, err := io.ReadAll(io.LimitReader(r.Body, maxRequestSize))
		if err == nil {
			result, err = run(r.Context(), protocol.SlotName(name))
		}
		// A client that has gone needs no answer.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(socketTimeout))
		if err != nil {
			w.WriteHeader(http.StatusConflict)
			_ = json.NewEncoder(w).Encode(protocol.Describe(err))
			return
		}
		_ = json.NewEncoder(w).Encode(result)
	})
}

func (s *Server) createSlot(ctx context.Context, name protocol.SlotName) (admin.Slot, error) {
	if err := s.Slots.Create(ctx, nil, protocol.CreateSlot{Name: name, ReserveWAL: true}); err != nil {
		return admin.Slot{}, err
	}
	info, _ := s.Slots.Find(name)
	return s.slot(info), nil
}

func (s *Server) dropSlot(ctx context.Context, name protocol.SlotName) (admin.Slot, error) {
	info, _ := s.Slots.Find(name)
	err := s.Slots.Drop(ctx, nil, protocol.DropSlot{Name: name})
	if errors.Is(err, slots.ErrNotHere) {
		err = protocol.Errorf(protocol.UndefinedObject, "replication slot %q does not exist in the relay", name).
			WithHint("Drop a slot of the upstream's with pg_drop_replication_slot.")
	}
	info.Name, info.Phase = name, cmp.Or(info.Phase, spool.SlotReleased)
	return s.slot(info), err
}

func (s *Server) releaseSlot(ctx context.Context, name protocol.SlotName) (admin.Slot, error) {
	info, err := s.Slots.Release(ctx, name)
	return s.slot(info), err
}
