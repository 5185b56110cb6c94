package main

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"
)

const (
	fileBytesStandard = 64 << 10
	pngSignature      = "\x89PNG\r\n\x1a\n"
)

var (
	// They bring a webhook to 1.2 KB.
	logs   = strings.Repeat(`step 12/28 [00:01<00:02, 8.41it/s]\n`, 16)
	filler = randomBytes(1 << 20)
)

type input struct {
	Prompt    string `json:"prompt"` // The job's key, by which bills are counted.
	FileBytes int64  `json:"file_bytes,omitempty"`
	Hold      bool   `json:"hold,omitempty"` // It stays queued.
}

type prediction struct {
	id, model, webhook, createdAt string
	input                         input
	rawInput                      []byte
	sha256                        string // Of its file. Worked out only for the check, after the timed runs.
	status                        atomic.Value
	succeededAt                   atomic.Int64
}

func newPrediction(model, webhook string, in input, rawInput []byte) *prediction {
	now := time.Now().UTC().Format(time.RFC3339Nano)
	p := &prediction{id: randomName(), model: model, webhook: webhook, createdAt: now, input: in, rawInput: rawInput}
	p.status.Store("starting")
	return p
}

func (p *prediction) json() []byte {
	status, output := p.status.Load().(string), "null"
	if status == "succeeded" {
		output = fmt.Sprintf(`["http://%s/files/%s/output.png"]`, *address, p.id)
	}
	const shape = `{"id":"%[1]s","model":"%[2]s","version":"hidden","status":"%[3]s","input":%[4]s,"output":%[5]s,` +
		`"error":null,"logs":"%[6]s","data_removed":false,"created_at":"%[7]s","webhook":"%[8]s",` +
		`"urls":{"get":"http://%[9]s/v1/predictions/%[1]s","cancel":"http://%[9]s/v1/predictions/%[1]s/cancel"}}`
	body := make([]byte, 0, 1400)
	return fmt.Appendf(body, shape, p.id, p.model, status, p.rawInput, output, logs, p.createdAt, p.webhook, *address)
}

// announce sends the prediction as it is now, signed as Standard Webhooks prescribes.
func (p *prediction) announce() error {
	body, id, now := p.json(), "msg_"+randomName(), time.Now().Unix()
	mac := hmac.New(sha256.New, signingKey)
	fmt.Fprintf(mac, "%s.%d.", id, now)
	mac.Write(body)
	signature := base64.StdEncoding.EncodeToString(mac.Sum(nil))
	headers := fmt.Sprintf("Webhook-Id: %s\r\nWebhook-Timestamp: %d\r\nWebhook-Signature: v1,%s\r\n", id, now, signature)
	_, path, _ := strings.Cut(strings.TrimPrefix(p.webhook, "http://"), "/")
	return receivers.post("/"+path, headers, body)
}

func (p *prediction) fileBytes() int64 {
	if p.input.FileBytes == 0 {
		return fileBytesStandard
	}
	return max(p.input.FileBytes, int64(len(pngSignature)+len(p.id)))
}

// writeFile begins with the prediction's id, so that a file stored for the wrong job fails the check.
func (p *prediction) writeFile(w io.Writer) {
	head, _ := io.WriteString(w, pngSignature+p.id)
	for left := p.fileBytes() - int64(head); left > 0; left -= int64(len(filler)) {
		if _, err := w.Write(filler[:min(left, int64(len(filler)))]); err != nil {
			return
		}
	}
}

func randomName() string {
	const letters = "abcdefghijklmnopqrstuvwxyz234567"
	name := randomBytes(26)
	for i, random := range name {
		name[i] = letters[random%32]
	}
	return string(name)
}

func randomBytes(count int) []byte {
	random := make([]byte, count)
	for i := range random {
		random[i] = byte(rand.Uint32())
	}
	return random
}
