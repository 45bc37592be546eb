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

// iterations and saltLen are PostgreSQL's defaults for a SCRAM verifier.
const (
	iterations = 4096
	saltLen    = 16
	keyLen     = sha256.Size
)

// Gatekeeper is a Policy with its passwords hashed, ready to check logins. It is immutable, so that a reload does not
// change the certificate or the rules in the middle of a login.
type Gatekeeper struct {
	*Policy
	dialer *upstream.Dialer
	// key is a secret stored in the data directory. Salts are derived from it, so they stay the same after a restart.
	key      []byte
	accounts map[string]account
	// iterations has the SCRAM iteration count of each account, sorted. A decoy takes one of them.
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
			factors := scram.KeyFactors{Salt: string(g.mac("salt", role)[:saltLen]), Iters: iterations}
			credentials, err := hashPassword(s.password, factors)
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

// decoy returns credentials for an unknown role. No proof matches them, and a client cannot tell them from an
// account's.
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
	// credential is a fingerprint of the secret that Dialer logs in with. A verdict applies to only one credential.
	credential string
}

// The values of Identity.credential for a login without a password, and for one with the relay's own credentials.
const (
	noCredential  = "none"
	ownCredential = "own"
)

// credential returns the fingerprint of an account's password.
func (g *Gatekeeper) credential(a account) string {
	return hex.EncodeToString(g.mac("credential", string(a.StoredKey))[:8])
}

// byPassword returns the identity of an account whose password is known.
func (g *Gatekeeper) byPassword(role string) Identity {
	a := g.accounts[role]
	return Identity{Dialer: g.dialer.As(role, a.password), credential: g.credential(a)}
}

// byKey returns the identity of a client that has proved its password by SCRAM, which revealed its ClientKey.
func (g *Gatekeeper) byKey(role string, clientKey []byte) Identity {
	a := g.accounts[role]
	if a.password != "" {
		return g.byPassword(role)
	}
	keys := upstream.Keys{Client: clientKey, Server: a.ServerKey}
	return Identity{Dialer: g.dialer.AsProven(role, keys), credential: g.credential(a)}
}

// vouchedFor returns the identity of a client that was admitted without proving a password. It gets its role's
// password from the users file, if there is one. Only --auth trust lends the relay's credentials, and only to the
// relay's own role.
func (g *Gatekeeper) vouchedFor(role string) Identity {
	switch {
	case g.users[role].password != "":
		return g.byPassword(role)
	case g.trusting() && role == g.own:
		return Identity{Dialer: g.dialer, credential: ownCredential}
	}
	return Identity{Dialer: g.dialer.As(role, ""), credential: noCredential}
}

// ownIdentity returns the identity that a client with the relay's own role would have. known is false if the relay
// cannot log in that way until a client has proved the password.
func (g *Gatekeeper) ownIdentity() (id Identity, known bool) {
	if g.trusting() {
		return g.vouchedFor(g.own), true
	}
	return g.byPassword(g.own), g.accounts[g.own].password != ""
}

// knows reports whether a client of this role could still log in with that credential.
func (g *Gatekeeper) knows(role, credential string) bool {
	a, found := g.accounts[role]
	return found && credential == g.credential(a) || credential == g.vouchedFor(role).credential
}
