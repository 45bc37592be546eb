package catalog

import (
	"crypto/rand"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

var saltKeyKey = recordKey{kind: kindSaltKey}

// LoginKey identifies a login: a role, a database and a password.
type LoginKey struct {
	Role string `json:"role"`
	// Database is empty for physical replication.
	Database string `json:"database,omitzero"`
	// Credential tells one of a role's passwords from another, and cannot be logged in with.
	Credential string `json:"credential,omitzero"`
}

func (k LoginKey) key() recordKey {
	name := k.Role + "\x00" + k.Database
	if k.Credential != "" {
		name += "\x00" + k.Credential
	}
	return recordKey{kind: kindLogin, name: name}
}

// Login records that the upstream admitted a role for replication.
type Login struct {
	LoginKey
	// Parameters are the ParameterStatus values that the upstream sent.
	Parameters map[string]string `json:"parameters"`
	// Confirmed is when the upstream was last known to admit the role. It is zero in a record of format 1.
	Confirmed time.Time `json:"confirmed,omitzero"`
	// Suspended is when the login stopped counting in an outage. It is zero while the login counts.
	Suspended time.Time `json:"suspended,omitzero"`
	// FromFormat1 says that the login was first stored in format 1, so it may have clients that no profile describes.
	FromFormat1 bool `json:"from_format_1,omitzero"`
	// DecodingRefused says that the upstream did not let the role use pgoutput when it was last asked.
	DecodingRefused bool `json:"decoding_refused,omitzero"`
	// DecodingUntold says that the relay has never been able to tell whether the role may use pgoutput.
	DecodingUntold bool `json:"decoding_untold,omitzero"`
	// OpaquePlugins are the other plugins that the role was known to be allowed when the upstream was last asked.
	OpaquePlugins []protocol.Plugin `json:"opaque_plugins,omitempty"`
	// Profiles describe the role's sessions, the most recently used first. A record of format 1 has none.
	Profiles []Profile `json:"profiles,omitempty"`
}

// Profile has the settings that a session on the upstream began with. It is immutable.
type Profile struct {
	// Given are those of the client's start-up settings that the other fields depend on.
	Given map[string]string `json:"given,omitempty"`
	// Parameters are the ParameterStatus values that the upstream sent.
	Parameters map[string]string `json:"parameters"`
	// Settings has every setting that shapes text values, or none if they are not known.
	Settings map[string]string `json:"settings,omitempty"`
	// Role is current_user. Schemas says whether it may use each schema that matters to its search_path.
	Role    string          `json:"role,omitzero"`
	Schemas map[string]bool `json:"schemas,omitempty"`
}

// Logins returns every login.
func (c *Catalog) Logins() ([]Login, error) { return listRecords[Login](c, recordKey{kind: kindLogin}) }

// PutLogin creates or replaces a login.
func (c *Catalog) PutLogin(login Login) error { return putRecord(c, login.key(), login) }

// DeleteLogin removes a login, if it exists.
func (c *Catalog) DeleteLogin(who LoginKey) error { return c.remove(who.key()) }

// SaltKey returns random bytes that stay the same for a data directory and its mirror.
func (c *Catalog) SaltKey() ([]byte, error) {
	key, found, err := c.read(saltKeyKey)
	if err != nil || found {
		return key, err
	}
	key = []byte(rand.Text())
	var list changeList
	list.put(saltKeyKey, key)
	return key, c.commit(list)
}
