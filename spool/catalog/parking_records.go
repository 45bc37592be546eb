package catalog

import (
	"fmt"

	"github.com/walrelay/walrelay/feedback"
)

// ParkingSlot says that the upstream may have a slot of the relay's that keeps WAL for a parked physical slot. It is
// stored before that slot is created, and removed after it is dropped.
type ParkingSlot struct {
	ID feedback.ParkingID `json:"id"`
}

func parkingKey(id feedback.ParkingID) recordKey {
	return recordKey{kind: kindParking, name: fmt.Sprintf("%010d", id)}
}

// ParkingSlots returns every such record, by number.
func (c *Catalog) ParkingSlots() ([]ParkingSlot, error) {
	return listRecords[ParkingSlot](c, recordKey{kind: kindParking})
}

// PutParkingSlot stores a record.
func (c *Catalog) PutParkingSlot(slot ParkingSlot) error {
	return putRecord(c, parkingKey(slot.ID), slot)
}

// DeleteParkingSlot removes a record, if it exists.
func (c *Catalog) DeleteParkingSlot(id feedback.ParkingID) error { return c.remove(parkingKey(id)) }
