package upstream

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// A relay's ledger is a text that the upstream keeps for it, in its role's search_path for the database template0.
// Nobody can connect there, so the setting never takes effect. Any role may store one for itself and no other role
// can change it. It reaches every standby, is in no dump, and goes with the role.
//
// The relays that share a role each have one element of the path: the relay's name, a colon, and the text.

// ForLedger is the purpose of the connections that read and write the ledger.
const ForLedger Purpose = "_ledger"

const (
	alterOwnRole = "ALTER ROLE CURRENT_USER IN DATABASE template0 "
	ledgersQuery = `SELECT c FROM pg_catalog.pg_db_role_setting, unnest(setconfig) c WHERE starts_with(c, 'search_path=')
		AND setdatabase = (SELECT oid FROM pg_database WHERE datname = 'template0')
		AND setrole = (SELECT oid FROM pg_roles WHERE rolname = current_user)`
	// prepareLedger keeps the commit from waiting for a standby, which may wait for the relay. The time limits keep a
	// stalled session out of the way of CREATE DATABASE, which waits for 5 seconds.
	prepareLedger = `SET search_path = ''; SET synchronous_commit = local; SET statement_timeout = '3s';
		SET idle_session_timeout = '3s'; SET idle_in_transaction_session_timeout = '3s'`
)

var ledgerElement = regexp.MustCompile(`[a-z0-9_]+:[A-Za-z0-9_-]+`)

// ReadLedger returns the relay's ledger, or "" if it has none.
func (c *Conn) ReadLedger() (string, error) {
	if _, err := c.exec(prepareLedger); err != nil {
		return "", err
	}
	own, _, err := c.ledgers()
	return own, err
}

// ledgers returns the relay's ledger, and the path's elements for other relays as SQL literals.
func (c *Conn) ledgers() (own string, others []string, _ error) {
	result, err := c.exec(ledgersQuery)
	for _, element := range ledgerElement.FindAllString(strings.Join(result, ""), -1) {
		if text, is := strings.CutPrefix(element, string(c.dialer.Name())+":"); is {
			own = text
		} else {
			others = append(others, "'"+element+"'")
		}
	}
	return own, others, err
}

// ErrLedgerChanged says that somebody else has written the relay's ledger since it was read.
var ErrLedgerChanged = errors.New("another relay of this name has written the ledger")

// ReplaceLedger durably replaces the ledger that ReadLedger has returned on this connection. The text must be in the
// URL alphabet of base64, or empty for no ledger. After an error the connection must be closed.
func (c *Conn) ReplaceLedger(read, text string) error {
	// Any change to the row keeps another relay from changing it between the query and the commit.
	if _, err := c.exec("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; " + alterOwnRole + "SET geqo = on"); err != nil {
		return err
	}
	own, path, err := c.ledgers()
	if err != nil {
		return err
	}
	if own != read {
		return ErrLedgerChanged
	}
	if text != "" {
		path = append(path, fmt.Sprintf("'%s:%s'", c.dialer.Name(), text))
	}
	change := "RESET search_path"
	if len(path) > 0 {
		change = "SET search_path = " + strings.Join(path, ", ")
	}
	_, err = c.exec(alterOwnRole + change + "; " + alterOwnRole + "RESET geqo; COMMIT")
	return err
}
