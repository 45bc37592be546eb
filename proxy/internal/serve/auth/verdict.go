package auth

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// maxVerdicts bounds the logins that are stored, and so the time that it takes to recheck them.
	maxVerdicts = 2048
	// maxProfiles is how many sets of start-up settings are stored for one login.
	maxProfiles = 64
)

// verdict says that the upstream admitted a login. It is immutable.
type verdict struct {
	catalog.Login
	// identity is zero until the login is confirmed in this process. It is never stored.
	identity Identity
}

// counts reports whether the verdict stands in for the upstream in an outage.
func (v verdict) counts() bool { return v.Suspended.IsZero() }

// relevant returns those of a client's settings that can change a Profile.
func relevant(settings map[string]string) map[string]string {
	others := []string{
		"default_transaction_read_only", "role", "session_authorization", "standard_conforming_strings", pluginsSetting,
	}
	var given map[string]string
	for _, name := range slices.Concat(feedback.ShapingSettings, others) {
		if value, set := settings[name]; set {
			if given == nil {
				given = map[string]string{}
			}
			given[name] = value
		}
	}
	return given
}

// session returns the state in which the client's session would have begun when the upstream was last asked.
func (v verdict) session(request Request) Session {
	given := relevant(request.Settings)
	session := Session{DecodingRefused: v.DecodingRefused, OpaquePlugins: v.OpaquePlugins}
	if libraries, set := given[pluginsSetting]; set {
		// The upstream has let the role give that value only if it has a profile.
		session.OpaquePlugins = slices.DeleteFunc(feedback.ListedPlugins(libraries), func(plugin protocol.Plugin) bool {
			return v.find(given) < 0 && !slices.Contains(v.OpaquePlugins, plugin)
		})
	}
	if libraries, set := given[pluginsSetting]; set && !feedback.ListsPlugin(libraries, plugin) {
		session.DecodingRefused = true
	}
	if _, set := given[pluginsSetting]; !set && v.DecodingUntold {
		session.Unknown = protocol.Errorf(protocol.CannotConnectNow,
			"cannot tell whether role %q may use the output plugin %s", v.Role, plugin).
			WithDetail("The relay could not find that out while the upstream was reachable.").WithHint("Wait for the upstream.")
	}
	if i := v.find(given); i >= 0 {
		session.Profile = v.Profiles[i]
		return session
	}
	session.Profile = catalog.Profile{Given: given, Parameters: maps.Clone(v.Parameters)}
	for name := range v.Parameters {
		if value, set := given[strings.ToLower(name)]; set {
			session.Parameters[name] = value
		}
	}
	// A login that was stored in format 1 gets no settings, and so asks for the key that its feed has in that format.
	if !v.FromFormat1 && v.Database != "" && session.Unknown == nil {
		session.Profile, session.Unknown = v.compose(session.Profile)
	}
	return session
}

func (v verdict) find(given map[string]string) int {
	return slices.IndexFunc(v.Profiles, func(p catalog.Profile) bool { return maps.Equal(p.Given, given) })
}

// compose fills in the settings of a profile that was never stored. It takes them from a stored profile that shows
// the role's default for every setting that the client has not given. The given values stay as the client spelled
// them. A spelling that is not canonical leads to a key that no feed has, and so never to a wrong feed.
func (v verdict) compose(profile catalog.Profile) (catalog.Profile, error) {
	i := slices.IndexFunc(v.Profiles, func(base catalog.Profile) bool {
		for name := range base.Given {
			if _, given := profile.Given[name]; !given {
				return false
			}
		}
		return base.Given["role"] == profile.Given["role"]
	})
	if i < 0 {
		return profile, protocol.Errorf(protocol.CannotConnectNow,
			"cannot tell the settings of role %q without the upstream", v.Role).
			WithDetail("The role has not logged in with these start-up settings before.").
			WithHint("Connect with the settings that it used before, or wait for the upstream.")
	}
	base := v.Profiles[i]
	profile.Settings, profile.Role, profile.Schemas = maps.Clone(base.Settings), base.Role, base.Schemas
	for _, name := range feedback.ShapingSettings {
		if value, set := profile.Given[name]; set && value != base.Given[name] {
			profile.Settings[name] = value
		}
	}
	for name := range profile.Parameters {
		if value, shaping := profile.Settings[strings.ToLower(name)]; shaping {
			profile.Parameters[name] = value
		}
	}
	return profile, nil
}

func (a *Authenticator) verdict(who catalog.LoginKey) (v verdict, stored bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	v, stored = a.verdicts[who]
	return v, stored
}

// standing returns a login's verdict, and whether there is one that counts in an outage.
func (a *Authenticator) standing(who catalog.LoginKey) (v verdict, counts bool) {
	v, stored := a.verdict(who)
	return v, stored && v.counts()
}

// admit records that the upstream has admitted a login. byClient says that a client asked for the session, in which
// case its profile is recorded too. admit reports whether more than the time of confirmation has changed. Only then
// need the caller wait for save.
func (a *Authenticator) admit(request Request, session Session, byClient bool) (changed bool) {
	who, now := request.login(), time.Now()
	a.noteRightPassword(who)
	a.mu.Lock()
	defer a.mu.Unlock()
	old, stored := a.verdicts[who]
	described := (session.Settings != nil || who.Database == "") && storable(session.Profile)
	switch {
	// A reload may have taken the credential away meanwhile.
	case a.lifetime.Err() != nil, !a.Gatekeeper().knows(who.Role, who.Credential):
		return false
		// A new record without a profile would be mistaken for one of format 1.
	case !stored && who.Database != "" && (!byClient || !described):
		return false
	}
	if !stored {
		fits := a.makeRoomLocked()
		if !fits {
			return false
		}
	}
	next := verdict{Login: old.Login, identity: request.Identity}
	if !stored {
		next.Login = catalog.Login{
			LoginKey: who, Parameters: session.Parameters,
			DecodingRefused: session.DecodingRefused, DecodingUntold: session.pluginsUntold,
		}
	}
	next.Login = withDefaults(next.Login, session)
	next.Suspended = time.Time{}
	if byClient && described {
		next.Profiles = withProfile(old, session.Profile)
	}
	changed = !reflect.DeepEqual(next.Login, old.Login)
	// The time of confirmation is not renewed for every client, so that a burst of logins does not cost a sync each.
	if changed || !byClient || now.Sub(old.Confirmed).Abs() > a.interval {
		next.Confirmed = now
		a.noteUnsavedLocked(who)
	}
	a.verdicts[who] = next
	if !old.counts() {
		a.Log.Info("the upstream admits a role again", zap.String("role", who.Role), zap.String("database", who.Database))
		a.recheckSoon.Raise() // The role's other verdicts may have waited for this client's key.
	}
	return changed
}

// withDefaults returns the login updated with what a session shows about the role itself. It ignores whatever may
// come from the client's start-up settings.
func withDefaults(login catalog.Login, session Session) catalog.Login {
	if session.Given == nil {
		login.Parameters = session.Parameters
	}
	_, given := session.Given[pluginsSetting]
	if !given && !session.pluginsUntold && (session.Settings != nil || session.DecodingRefused) {
		login.DecodingRefused, login.DecodingUntold = session.DecodingRefused, false
	}
	if !given && session.Settings != nil {
		login.OpaquePlugins = session.OpaquePlugins
	}
	return login
}

// withProfile returns a verdict's profiles with this profile among them. When there are too many, the last is
// dropped. To save writes, a known profile moves to the front only if it has changed or is in the back half.
func withProfile(v verdict, profile catalog.Profile) []catalog.Profile {
	others := slices.Clone(v.Profiles)
	if i := v.find(profile.Given); i >= 0 {
		if i < maxProfiles/2 && reflect.DeepEqual(others[i], profile) {
			return v.Profiles
		}
		others = slices.Delete(others, i, i+1)
	}
	return append([]catalog.Profile{profile}, others[:min(len(others), maxProfiles-1)]...)
}

// storable reports whether the catalog, which stores JSON, would give a profile back unchanged.
func storable(p catalog.Profile) bool {
	texts := slices.Collect(maps.Values(p.Given))
	texts = slices.AppendSeq(texts, maps.Values(p.Settings))
	texts = slices.AppendSeq(texts, maps.Keys(p.Schemas))
	return utf8.ValidString(p.Role + " " + strings.Join(texts, " "))
}
