package integration

import "testing"

// TestQueueSQLChangesOnlyTheRowsThatChanged runs what queue show --sql prints on a copy of the tables.
func TestQueueSQLChangesOnlyTheRowsThatChanged(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	const tables = `
		CREATE TABLE "it's $$" (id int PRIMARY KEY, v text);
		CREATE TABLE heir (PRIMARY KEY (id)) INHERITS ("it's $$");
		CREATE TABLE whole (id int, v text);
		CREATE TABLE whole_heir () INHERITS (whole);
		ALTER TABLE whole REPLICA IDENTITY FULL;
		CREATE TABLE root (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF root FOR VALUES FROM (0) TO (10);
		CREATE TABLE high PARTITION OF root DEFAULT;
		CREATE TABLE history (id int);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
			AS 'BEGIN INSERT INTO history VALUES (NEW.id); RETURN NEW; END';
		CREATE TRIGGER note AFTER UPDATE ON low FOR EACH ROW EXECUTE FUNCTION note();
		INSERT INTO "it's $$" VALUES (1), (2); INSERT INTO heir VALUES (1), (2);
		INSERT INTO whole VALUES (1); INSERT INTO whole_heir VALUES (1), (2); INSERT INTO root VALUES (1), (2), (11)`
	publisher.Exec("CREATE DATABASE source")
	publisher.Exec("CREATE DATABASE target")
	source, target := publisher.In("source"), publisher.In("target")
	both(tables, source, target)
	source.Exec("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root); INSERT INTO whole VALUES (2)")
	relay := w.Relay(publisher)
	source.Exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
	w.ConnectLogical(relay, "dbname=source").StartChanges("s", 0).Close()

	for _, sql := range []string{
		`DELETE FROM ONLY whole WHERE id = 2`, // The target lacks that row, and has one like it in the heir.
		`UPDATE ONLY "it's $$" SET v = 'new' WHERE id = 1; DELETE FROM ONLY "it's $$" WHERE id = 2`,
		`UPDATE ONLY whole SET v = 'new'`,
		`UPDATE root SET v = 'new' WHERE id <> 2; DELETE FROM root WHERE id = 2`,
		`TRUNCATE ONLY "it's $$", root`,
	} {
		target.Psql(relay.Run("queue", "show", "s", "--sql", "--xid", source.Commit(sql)))
		for _, table := range []string{`"it's $$"`, "whole", "root", "history"} {
			rows := "SELECT tableoid::regclass::text, x::text FROM " + table + " x ORDER BY 1, 2"
			equal(t, table+" after "+sql, target.Exec(rows), source.Exec(rows))
		}
	}
}
