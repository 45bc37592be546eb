package session

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// describe returns the settings of the client's session as the upstream has them now, or as they were stored if the
// upstream is down.
func (s *session) describe(ctx context.Context) (auth.Session, error) {
	if !s.tunnel.Open() {
		if err := s.confirmAgain(ctx); err != nil {
			return auth.Session{}, err
		}
		return s.withoutUpstream(), s.report(s.begun.Parameters)
	}
	rows, err := s.queryOwn(ctx, auth.SessionQuery)
	if err != nil {
		return auth.Session{}, err
	}
	own, err := s.begun.With(rows)
	if err != nil || own.ConfigLoaded == s.begun.ConfigLoaded {
		return own, err
	}
	// The upstream has reloaded its configuration since begun was read, and begun supplies what the rows do not say.
	if err := s.confirmAgain(ctx); err != nil {
		return auth.Session{}, err
	}
	return s.begun.With(rows)
}

// confirmAgain renews begun. It keeps the old value if the upstream neither describes the session nor refuses it.
func (s *session) confirmAgain(ctx context.Context) error {
	confirm := s.Auth.Confirm
	if s.target.Mode == upstream.Ordinary { // Such a login must leave no verdict, which would count for replication.
		confirm = s.Auth.Preview
	}
	fresh, err := confirm(ctx, s.login)
	if err == nil && (fresh.Settings != nil || s.begun.Settings == nil) {
		s.begun = fresh
	}
	if protocol.CodeOf(err) == protocol.CannotConnectNow {
		return nil
	}
	return err
}

// withoutUpstream returns the settings of the client's session for as long as it has no upstream session.
func (s *session) withoutUpstream() auth.Session {
	own := s.begun
	if s.emptyPath && own.Settings != nil {
		own.Settings = maps.Clone(own.Settings)
		own.Settings["search_path"] = ""
	}
	return own
}

// answerSessionQuery answers auth.SessionQuery for a downstream relay, which sends it right after its login or in a
// session that has run SQL.
func (s *session) answerSessionQuery(ctx context.Context) (reply []byte, err error) {
	own := s.withoutUpstream()
	if s.tunnel.Open() {
		if own, err = s.describe(ctx); err != nil {
			return nil, err
		}
	}
	if own.Unknown != nil {
		return nil, own.Unknown
	}
	reply = protocol.AppendColumns(nil, nullField("kind"), nullField("name"), nullField("value"))
	for _, row := range own.Rows() {
		reply = protocol.Append(reply, &pgproto3.DataRow{Values: [][]byte{[]byte(row[0]), []byte(row[1]), []byte(row[2])}})
	}
	return protocol.AppendComplete(reply, "SELECT"), nil
}

// report tells the client where the parameters of a new upstream session differ from those that it knows.
func (s *session) report(parameters map[string]string) error {
	var out []byte
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		value := parameters[name]
		if name == "search_path" && s.emptyPath {
			value = ""
		}
		if name != "application_name" && s.parameters[name] != value {
			s.parameters[name] = value
			out = protocol.Append(out, &pgproto3.ParameterStatus{Name: name, Value: value})
		}
	}
	if len(out) == 0 {
		return nil
	}
	return s.conn.Write(out)
}

// feedKey returns the key of the feed that formats values as the client's own session would.
func (s *session) feedKey(own auth.Session, selection protocol.Selection) catalog.FeedKey {
	key := catalog.FeedKey{
		Database: s.target.Database, Selection: selection, Settings: maps.Clone(own.Settings),
		NoFailover: s.Attacher.NoFailover(),
	}
	if own.Settings != nil {
		path := own.Settings["search_path"]
		key.Settings["search_path"] = feedback.SearchPathFor(path, own.Role, s.Auth.OwnRole(), own.Schemas)
		return key
	}
	// The login was stored in format 1, when keys had only what the client had set.
	key.Settings = map[string]string{}
	for _, name := range feedback.ShapingSettings {
		if value, set := s.settings[name]; set {
			key.Settings[name] = value
		}
	}
	if s.emptyPath {
		key.Settings["search_path"] = ""
	}
	if encoding, set := key.Settings["client_encoding"]; set {
		key.Settings["client_encoding"] = strings.ToUpper(strings.ReplaceAll(encoding, "-", ""))
	}
	return key
}

// untilReloaded returns a context that ends if a reload on the upstream changes how the session
// writes values. A direct stream would go on in the new format, which a feed cannot. stop must be called.
func (s *session) untilReloaded(ctx context.Context, own auth.Session) (_ context.Context, stop func()) {
	ctx, end := context.WithCancelCause(ctx)
	before := s.begun
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for loaded := before.ConfigLoaded; ; {
			loaded = s.Auth.AwaitReload(ctx, loaded)
			if loaded == "" {
				return
			}
			after, err := s.Auth.Preview(ctx, s.login)
			if err != nil {
				loaded = before.ConfigLoaded
				s.Auth.Pause(ctx)
				continue
			}
			if name := feedback.ReloadedSetting(own.Settings, before.Settings, after.Settings); name != "" {
				end(slots.Reconnect(protocol.Fatalf(protocol.AdminShutdown,
					"terminating connection because the setting %q has changed on the upstream", name).
					WithDetail("The stream's values are written under %q, and a direct one's under %q.",
						before.Settings[name], after.Settings[name])))
				return
			}
		}
	})
	return ctx, func() {
		end(nil)
		watcher.Wait()
	}
}
