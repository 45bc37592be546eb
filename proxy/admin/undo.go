package admin

import "github.com/walrelay/walrelay/protocol"

// UndoRequest names the transactions to undo.
type UndoRequest struct {
	Selector
	// FromSubscriber says that old values are to come from the slot's subscriber.
	FromSubscriber bool `json:"from_subscriber,omitzero"`
}

// UndoPlan has what it takes, besides their rows, to undo some transactions.
type UndoPlan struct {
	// Transactions are in commit order. There is at least one.
	Transactions []Transaction `json:"transactions"`
	// Between has the commit LSNs of the others among them that change their tables. It is only for FromSubscriber.
	Between []protocol.LSN `json:"between,omitempty"`
	// Tables are as the upstream has them now, which is as the transactions had them, without unpublished columns.
	Tables []protocol.TableFacts `json:"tables"`
	// The rest says how the slot's values were written.
	Publications []string          `json:"publications"`
	Settings     map[string]string `json:"settings"`
	Binary       bool              `json:"binary,omitzero"`
	// Recoded says that text in hex does not have the bytes of the database's encoding.
	Recoded bool `json:"recoded,omitzero"`
}

// ChangesRequest asks for the changes that some transactions make to some tables.
type ChangesRequest struct {
	CommitLSNs []protocol.LSN        `json:"commit_lsns"`
	Tables     []protocol.RelationID `json:"tables"`
}

// Change is a row with its transaction.
type Change struct {
	Ref
	Row
}
