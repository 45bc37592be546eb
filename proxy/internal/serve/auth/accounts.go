package auth

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"maps"
	"slices"

	"github.com/xdg-go/scram"

	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// iterations and saltLen are PostgreSQL's defaults.
const (
	iterations = 4096
	saltLen    = 16
	keyLen     = sha256.Size
)

// Gatekeeper is a Policy that is ready for logins. It is immutable, so that a reload
// does not change the certificate or the rules in the middle of one.
type Gatekeeper struct {
	*Policy
	dialer *upstream.Dialer
	// key is the data directory's. It makes salts that no restart changes.
	key      []byte
	accounts map[string]account
	// iterations has each account's count, in order.
	iterations []int
}

// account is a role that can prove its password.
type account struct {
	scram.StoredCredentials
	// password is empty if only the verifier is known.
	password string
}

func newGatekeeper(policy *Policy, dialer *upstream.Dialer, key []byte) (*Gatekeeper, error) {
	g := &Gatekeeper{Policy: policy, dialer: dialer, key: key, accounts: map[string]account{}}
	secrets := map[string]secret{policy.own: {password: policy.ownPassword}}
	maps.Copy(secrets, policy.users)
	for role, s := range secrets {
		switch {
		case s.verifier != nil:
			g.accounts[role] = account{StoredCredentials: *s.verifier}
		case s.password != "":
			credentials, err := hashPassword(s.password, scram.KeyFactors{Salt: string(g.mac("salt", role)[:saltLen]), Iters: iterations})
			if err != nil {
				return nil, err
			}
			g.accounts[role] = account{StoredCredentials: credentials, password: s.password}
		default:
			continue
		}
		g.iterations = append(g.iterations, g.accounts[role].Iters)
	}
	slices.Sort(g.iterations)
	return g, nil
}

func hashPassword(password string, factors scram.KeyFactors) (scram.StoredCredentials, error) {
	client, err := scram.SHA256.NewClient("", password, "")
	if err != nil {
		// PostgreSQL takes a password that SASLprep rejects as it is.
		if client, err = scram.SHA256.NewClientUnprepped("", password, ""); err != nil {
			return scram.StoredCredentials{}, err
		}
	}
	return client.GetStoredCredentialsWithError(factors)
}

func (g *Gatekeeper) mac(purpose, text string) []byte {
	mac := hmac.New(sha256.New, g.key)
	mac.Write([]byte(purpose + "\x00" + text))
	return mac.Sum(nil)
}

// decoy returns credentials that no proof matches, and that look like an account's from outside.
func (g *Gatekeeper) decoy(role string) scram.StoredCredentials {
	mac := g.mac("salt", role)
	factors := scram.KeyFactors{Salt: string(mac[:saltLen]), Iters: iterations}
	if len(g.iterations) > 0 {
		factors.Iters = g.iterations[int(binary.BigEndian.Uint16(mac[saltLen:]))%len(g.iterations)]
	}
	return scram.StoredCredentials{KeyFactors: factors}
}

// Identity is a client whom the relay has authenticated.
type Identity struct {
	// Dialer has the client's rights, and no others.
	Dialer *upstream.Dialer
	// credential stands for what Dialer logs in with. A verdict on one says nothing of another.
	credential string
}

// What stands for a credential that is no account's.
const (
	noCredential  = "none"
	ownCredential = "own"
)

func (g *Gatekeeper) credential(a account) string {
	return hex.EncodeToString(g.mac("credential", string(a.StoredKey))[:8])
}

// byPassword returns the identity of an account whose password is known.
func (g *Gatekeeper) byPassword(role string) Identity {
	a := g.accounts[role]
	return Identity{Dialer: g.dialer.As(role, a.password), credential: g.credential(a)}
}

// byKey returns the identity of a client that has proved that it has the key.
func (g *Gatekeeper) byKey(role string, clientKey []byte) Identity {
	a := g.accounts[role]
	if a.password != "" {
		return g.byPassword(role)
	}
	return Identity{Dialer: g.dialer.AsProven(role, upstream.Keys{Client: clientKey, Server: a.ServerKey}), credential: g.credential(a)}
}

// vouchedFor returns the identity of a client that has proved no password. It gets the one
// in the users file, if any. Only --auth trust lends the relay's credentials, and only to its own role.
func (g *Gatekeeper) vouchedFor(role string) Identity {
	switch {
	case g.users[role].password != "":
		return g.byPassword(role)
	case g.trusting() && role == g.own:
		return Identity{Dialer: g.dialer, credential: ownCredential}
	}
	return Identity{Dialer: g.dialer.As(role, ""), credential: noCredential}
}

// ownIdentity returns what the relay's role has as a client, unless that takes a client's proof.
func (g *Gatekeeper) ownIdentity() (id Identity, known bool) {
	if g.trusting() {
		return g.vouchedFor(g.own), true
	}
	return g.byPassword(g.own), g.accounts[g.own].password != ""
}

// knows reports whether a client could still come with a credential.
func (g *Gatekeeper) knows(role, credential string) bool {
	a, found := g.accounts[role]
	return found && credential == g.credential(a) || credential == g.vouchedFor(role).credential
}
