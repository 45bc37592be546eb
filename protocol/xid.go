package protocol

// XID is a transaction ID as SQL and pgoutput show it. Zero means "no transaction".
type XID uint32

// FullXID is a transaction ID with its epoch in the upper half, so that plain
// comparison works across wraparound. Zero means "no transaction".
type FullXID uint64

// firstNormalXID is the lowest ID that a transaction can have. PostgreSQL treats
// lower ones in feedback as absent, whatever their epoch.
const firstNormalXID = 3

// NewFullXID joins an epoch and a 32-bit transaction ID.
func NewFullXID(epoch, xid uint32) FullXID {
	if xid < firstNormalXID {
		return 0
	}
	return FullXID(epoch)<<32 | FullXID(xid)
}

// XID returns the 32-bit ID, as pg_replication_slots shows it.
func (x FullXID) XID() uint32 { return uint32(x) }

// Widen returns the full ID of a transaction that is less than half an epoch away from x. It returns zero for zero.
func (x FullXID) Widen(xid XID) FullXID {
	if xid == 0 {
		return 0
	}
	return x + FullXID(int32(uint32(xid)-x.XID()))
}

// Epoch returns how often the 32-bit ID had wrapped around.
func (x FullXID) Epoch() uint32 { return uint32(x >> 32) }
