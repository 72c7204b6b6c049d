// Plays the iterations of the level set, which are stacked vertically in one image.

const FRAME_MS = 220;

export function initializePlayer(element) {
  let timer = null;

  function showFrame(slider) {
    element.querySelector(".player img").style.objectPosition = `0 ${(100 * slider.value) / (Number(slider.max) || 1)}%`;
    element.querySelector(".player output").value = `Step ${slider.value}`;
  }

  function stopPlaying() {
    timer = clearInterval(timer);
    element.querySelector(".player button")?.replaceChildren("Play");
  }

  element.addEventListener("input", ({ target }) => {
    stopPlaying();
    showFrame(target);
  });
  element.addEventListener("click", ({ target }) => {
    if (!target.matches(".player button")) return;
    if (timer) return stopPlaying();
    const slider = element.querySelector(".player input");
    slider.value = 0;
    showFrame(slider);
    target.textContent = "Stop";
    timer = setInterval(() => {
      if (!slider.isConnected || slider.value === slider.max) return stopPlaying();
      slider.stepUp();
      showFrame(slider);
    }, FRAME_MS);
  });
}
