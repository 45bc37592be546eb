package spool

import (
	"crypto/rand"

	"github.com/cockroachdb/pebble/v2"
)

const (
	loginPrefix = "login/"
	saltKeyKey  = "salt_key"
)

// LoginKey says who logged in.
type LoginKey struct {
	Role string `json:"role"`
	// Database is empty for physical replication.
	Database string `json:"database,omitzero"`
	// Credential tells one of a role's passwords from another, and cannot be logged in with.
	Credential string `json:"credential,omitzero"`
}

func (k LoginKey) key() string {
	if k.Credential == "" {
		return loginPrefix + k.Role + "\x00" + k.Database
	}
	return loginPrefix + k.Role + "\x00" + k.Database + "\x00" + k.Credential
}

// Login records that the upstream admitted a role for replication.
type Login struct {
	LoginKey
	// Parameters are the ParameterStatus values that the upstream sent.
	Parameters map[string]string `json:"parameters"`
}

// Logins returns every login.
func (c *Catalog) Logins() ([]Login, error) { return listRecords[Login](c, loginPrefix) }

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
	return key, c.update(func(b *pebble.Batch) error { return b.Set([]byte(saltKeyKey), key, nil) })
}
