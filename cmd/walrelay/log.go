package main

import (
	"io"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/walrelay/walrelay/proxy/config"
)

// newLogger returns the relay's logger, and the queue through which it writes to out. Whatever else the relay
// writes to out must go through that queue too, or it could wait for ever for the log's reader.
func newLogger(format config.LogFormat, level zap.AtomicLevel, out io.Writer) (*zap.Logger, *logQueue) {
	encoder := newLogEncoder(format)
	queue := &logQueue{out: out, describeGap: func(dropped int) []byte { return gapLine(encoder, dropped) }}
	return zap.New(zapcore.NewCore(encoder, queue, level), zap.ErrorOutput(queue)), queue
}

func newLogEncoder(format config.LogFormat) zapcore.Encoder {
	encoding := zapcore.EncoderConfig{
		TimeKey:        "time",
		LevelKey:       "level",
		MessageKey:     "message",
		EncodeTime:     zapcore.ISO8601TimeEncoder,
		EncodeLevel:    zapcore.LowercaseLevelEncoder,
		EncodeDuration: zapcore.StringDurationEncoder,
	}
	if format == config.JSON {
		return zapcore.NewJSONEncoder(encoding)
	}
	return zapcore.NewConsoleEncoder(encoding)
}

// gapLine returns the log line that stands for dropped lines. It is written whatever log.level says, because the
// dropped lines had passed that level.
func gapLine(encoder zapcore.Encoder, dropped int) []byte {
	entry := zapcore.Entry{
		Time:    time.Now(),
		Level:   zap.WarnLevel,
		Message: "log lines were dropped, because the log's reader did not keep up",
	}
	line, err := encoder.EncodeEntry(entry, []zap.Field{zap.Int("lines", dropped)})
	if err != nil {
		return []byte(entry.Message + "\n")
	}
	return line.Bytes()
}
