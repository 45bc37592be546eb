package cluster

import (
	"cmp"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// defaultTimeout stands in when the upstream has no wal_sender_timeout.
const defaultTimeout = time.Minute

// maxStatusInterval is PostgreSQL's default wal_receiver_status_interval.
const maxStatusInterval = 10 * time.Second

// storedSettings are the upstream's settings that replication clients ask for, or that the relay itself needs.
var storedSettings = []string{
	"data_directory_mode", "server_version", "server_version_num",
	"wal_block_size", "wal_level", "wal_segment_size", "wal_sender_timeout", upstream.OwnSlotSetting,
}

// Setting returns one of the upstream's settings that the relay keeps, as last read.
func (c *Cluster) Setting(name string) (value string, stored bool) {
	value, stored = c.record.Load().Settings[name]
	return value, stored
}

// MajorVersion returns the upstream's major version, as last read.
func (c *Cluster) MajorVersion() int {
	version, _ := c.Setting("server_version")
	return upstream.MajorVersion(version)
}

// SenderTimeout returns the upstream's wal_sender_timeout, which may be zero.
func (c *Cluster) SenderTimeout() time.Duration {
	value, _ := c.Setting("wal_sender_timeout")
	timeout, _ := units.ParseMilliseconds(value)
	return timeout
}

// Timeout returns how long the upstream may stay silent on the WAL stream.
func (c *Cluster) Timeout() time.Duration {
	return cmp.Or(c.config.Timeout, c.SenderTimeout(), defaultTimeout)
}

// PingInterval returns how often a stream from the upstream must ask for a reply, so that
// neither side of an idle link reaches its timeout.
func (c *Cluster) PingInterval() time.Duration {
	return min(c.Timeout()/4, cmp.Or(c.SenderTimeout(), defaultTimeout)/4, maxStatusInterval)
}

// AckMode returns the mode in force for WAL. Logical failover slots wait for the slots in
// synchronized_standby_slots so that no subscriber gets ahead of a standby, and an
// acknowledgement from the spool would defeat that.
func (c *Cluster) AckMode() feedback.AckMode {
	list, _ := c.Setting(upstream.SynchronizedSlotsSetting)
	if list != "" && upstream.Lists(list, string(c.dialer.Name())) {
		return feedback.AckDownstream
	}
	return c.config.Ack
}

// ReadSettings reads the settings that the relay keeps, and stores them if they have changed.
func (c *Cluster) ReadSettings(conn *upstream.Conn) error {
	if err := c.ReadSynchrony(conn); err != nil {
		return err
	}
	names := storedSettings
	if conn.HasSynchronizedSlots() {
		names = append([]string{upstream.SynchronizedSlotsSetting}, names...)
	}
	settings := map[string]string{}
	for _, name := range names {
		value, err := conn.Show(name)
		if err != nil {
			return err
		}
		settings[name] = value
	}
	if maps.Equal(settings, c.record.Load().Settings) {
		return nil
	}
	before := c.AckMode()
	if err := c.Store(func(u *catalog.Upstream) { u.Settings = settings }); err != nil {
		return err
	}
	if mode := c.AckMode(); mode != before {
		c.log.Info("acknowledgement mode follows the upstream's synchronized_standby_slots",
			zap.String("ack", string(mode)))
	}
	return nil
}
