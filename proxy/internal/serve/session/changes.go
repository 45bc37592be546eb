package session

import (
	"context"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/serve/overlay"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// attachForSQL gives a slot to a function that gets or peeks at changes, with the key that a stream with those options
// would have in this session.
func (s *session) attachForSQL(
	ctx context.Context, call overlay.Attachment,
) (_ *slots.Lease, omit protocol.Omissions, err error) {
	if err := s.MayServe(); err != nil {
		return nil, omit, err
	}
	info, here := s.Slots.Find(call.Slot)
	if !here { // A call takes no slot over.
		return nil, omit, slots.ErrNotHere
	}
	command := protocol.StartLogical{Slot: call.Slot, Options: call.Options}
	options, invalid := s.readOptions(ctx, command)
	switch {
	case invalid != nil, info.Logical == nil, info.Logical.Database != s.target.Database:
	case call.TextFunction != "" && !options.Plugin.WritesText(call.Options):
		return nil, omit, protocol.Errorf(protocol.FeatureNotSupported,
			`logical decoding output plugin %q produces binary output, `+
				`but function "%s(name,pg_lsn,integer,text[])" expects textual data`, options.Plugin, call.TextFunction)
	}
	lease, _, err := s.attachLogical(ctx, command, options, invalid)
	if err != nil {
		return nil, omit, err
	}
	if err := checkHoldRules(lease, options.Plugin); err != nil {
		lease.Close()
		return nil, omit, err
	}
	return lease, options.omit, nil
}

// queryOwn runs a query of the relay's in the client's upstream session, which must be open.
func (s *session) queryOwn(ctx context.Context, sql string) ([][]string, error) {
	if s.target.Mode == upstream.Ordinary {
		return s.overlay.Query(ctx, sql)
	}
	return s.tunnel.Query(ctx, sql)
}
