package auth

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/spool/catalog"
)

// StaleRoles returns the roles whose entries in the users file the upstream has refused as wrong passwords, in order. A
// role leaves the list when its entry changes, or when the upstream accepts it after all.
func (a *Authenticator) StaleRoles() []string {
	g := a.Gatekeeper()
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.stale, func(role, credential string) bool { return !g.lists(role, credential) })
	return slices.Sorted(maps.Keys(a.stale))
}

// noteWrongPassword records that the upstream has refused a login's password. Only the users file's roles are recorded,
// so there are at most maxUsers.
func (a *Authenticator) noteWrongPassword(who catalog.LoginKey) {
	if a.Gatekeeper().lists(who.Role, who.Credential) {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.stale[who.Role] = who.Credential
	}
}

// noteRightPassword records that the upstream has accepted a login's password.
func (a *Authenticator) noteRightPassword(who catalog.LoginKey) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stale[who.Role] == who.Credential {
		delete(a.stale, who.Role)
	}
}

// lists reports whether the users file has that credential for a role.
func (g *Gatekeeper) lists(role, credential string) bool {
	_, listed := g.users[role]
	account, found := g.accounts[role]
	return listed && found && credential == g.credential(account)
}
